"""Every kind of leaf, node and placement, and what becomes of arrays that were handed out."""

from collections import OrderedDict

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from pyrift import InvalidArgumentError, NonFiniteError
from pyrift.jax import SGD, Adam, Group
from tests.jax.trees import PLACES, bits, everything, mesh, random_tree

GRID = np.arange(32, dtype=np.float32).reshape(4, 8)
every_place = pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
# On one device, a small array is copied by JAX, and a large one lent to it.
small_and_large = pytest.mark.parametrize("shape", [(4, 8), (516, 1022)], ids=["small", "large"])


def descend(parameters, gradients):
    return SGD(parameters, learning_rate=1).step(gradients)[0]


def traits(array):
    return jax.typeof(array), array.weak_type, array.sharding, array.committed


@every_place
@small_and_large
def test_placement_is_kept_and_each_shard_is_right(place, shape):
    start = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    original = place(start)
    new = descend(original, place(3 * start))
    assert traits(new) == traits(original)
    for shard in new.addressable_shards:
        np.testing.assert_array_equal(shard.data, -2 * start[shard.index])
    np.testing.assert_array_equal(original, start)


def column_major(array):
    placed = PLACES["last device"](array)
    return jax.device_put(placed, Format(Layout((1, 0)), placed.sharding))


@pytest.mark.parametrize(
    "form", [*PLACES.values(), column_major, np.asfortranarray, np.float64, jnp.bfloat16]
)
def test_a_gradient_may_be_anywhere_and_of_any_float_type(form):
    np.testing.assert_array_equal(descend(column_major(GRID), form(3 * GRID)), -2 * GRID)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64])
@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (1 << 19,)])
@pytest.mark.parametrize("place", ["uncommitted", "replicated"])
def test_type_and_shape_are_kept_also_outside_enable_x64(dtype, shape, place):
    with jax.enable_x64():
        original, gradient = (PLACES[place](np.full(shape, n / 3, dtype)) for n in (2, 1))
    new = descend(original, gradient)
    assert traits(new) == traits(original)
    np.testing.assert_array_equal(new, gradient, strict=True)


def test_small_updates_to_bfloat16_add_up():
    optimizer, gradient = Adam(jnp.ones(1, jnp.bfloat16)), jnp.ones(1, jnp.bfloat16)
    for _ in range(100):
        parameters, _ = optimizer.step(gradient)
    assert parameters == jnp.bfloat16(0.9)


def test_a_jitted_function_is_not_traced_again():
    parameters = {"weak": jnp.asarray(2.0), "float": 2.0, "w": PLACES["tiles"](GRID)}
    traces = []

    @jax.jit
    @jax.grad
    def gradient_of(tree):
        traces.append(tree)
        return tree["weak"] * tree["float"] * tree["w"].mean()

    optimizer = SGD(parameters)
    for _ in range(3):
        parameters, _ = optimizer.step(gradient_of(parameters))
    assert len(traces) == 1 and parameters["weak"].weak_type
    assert parameters["weak"] == pytest.approx(parameters["float"]) and parameters["float"] < 2


@pytest.mark.parametrize(
    "original",
    [2.0, np.float32(2), np.float64(2), np.full((), 2.0), np.full((4, 6), 2, ">f4").T[::2]],
    ids=lambda original: type(original).__name__,
)
def test_host_leaves_stay_on_the_host_and_are_never_written(original):
    optimizer = SGD([original], learning_rate=1)
    first, second = (optimizer.step([jnp.ones(np.shape(original))])[0][0] for _ in range(2))
    assert type(first) is type(original)
    assert np.asarray(first).dtype.name == np.asarray(original).dtype.name
    assert np.all(original == 2) and np.all(first == 1) and np.all(second == 0)


def test_leaves_without_a_gradient_are_left_alone():
    tree = {"frozen": jnp.ones(2), "gap": None, "unused": jnp.ones(2), "w": jnp.ones(2)}
    optimizer = Adam(tree, weight_decay=1)
    before = optimizer.parameters
    float0 = np.zeros(2, jax.dtypes.float0)
    after, _ = optimizer.step(tree | {"frozen": None, "unused": float0})
    assert after["frozen"] is before["frozen"] and after["unused"] is before["unused"]
    assert after["gap"] is None and (after["w"] < 1).all()
    assert optimizer.state()["step.frozen"] == 0


def test_other_leaves_are_carried_along_even_through_donation():
    tree = {"count": PLACES["replicated"](np.arange(4)), "key": jax.random.key(7)}
    tree["w"] = jnp.ones(2)
    optimizer = SGD(tree, learning_rate=1)
    gradients = jax.grad(lambda tree: tree["w"].sum(), allow_int=True)(tree)
    for _ in range(2):
        for leaf in tree.values():
            leaf.delete()
        tree, _ = optimizer.step(gradients)
    assert optimizer.parameter_names == ("w",) and (tree["w"] == -1).all()
    assert tree["key"] == jax.random.key(7) and tree["count"].tolist() == [0, 1, 2, 3]
    assert len(tree["count"].devices()) == 4


@pytest.mark.parametrize("place", ["uncommitted", "last device", "rows", "explicit rows"])
@pytest.mark.parametrize("generator", ["threefry2x32", "rbg"])
def test_keys_stay_where_they_were_whatever_mesh_is_set(place, generator):
    keys = PLACES[place](jax.random.split(jax.random.key(7, impl=generator), 4))
    tree = [keys, jnp.ones(2)]
    with jax.set_mesh(jax.make_mesh((2,), ("other",), (AxisType.Explicit,))):
        new, _ = descend(tree, [None, np.ones(2)])
    assert (new.dtype, new.sharding, new.committed) == (keys.dtype, keys.sharding, keys.committed)
    assert bits(jax.random.key_data(new)) == bits(jax.random.key_data(keys))


@pytest.mark.parametrize("dtype", [jnp.int32, jnp.complex64, jnp.float8_e4m3fn])
def test_a_gradient_for_a_leaf_that_cannot_be_trained_is_refused(dtype):
    tree = {"odd": jnp.ones(2, dtype), "w": jnp.ones(2)}
    with pytest.raises(InvalidArgumentError, match="'odd' is not float32"):
        SGD(tree).step(tree)


def test_an_equinox_model_trains_and_keeps_its_settings():
    layers = [equinox.nn.MLP(2, 1, 8, 1, key=jax.random.key(0)), equinox.nn.Dropout(0.25, True)]
    model = equinox.nn.Sequential(layers)
    loss_and_gradients = equinox.filter_jit(
        equinox.filter_value_and_grad(lambda model: (model(jnp.ones(2))[0] - 3) ** 2)
    )
    vectors = Group(lambda name, leaf: leaf.ndim < 2, weight_decay=0)
    optimizer = SGD(model, groups=[vectors], learning_rate=0.02)
    for _ in range(50):
        loss, gradients = loss_and_gradients(model)
        model, _ = optimizer.step(gradients)
    assert loss < 1e-4 and "layers.0.layers.1.bias" in optimizer.parameter_names
    assert type(model[1].p) is float and model[1].p == 0.25


def test_one_array_in_two_places_is_two_parameters_as_in_optax():
    zeros = jnp.zeros(1)
    assert descend([zeros, zeros], [jnp.ones(1), jnp.full(1, 2.0)]) == [-1, -2]


class Twice(list):
    """A node that gives all its children one key."""


jax.tree_util.register_pytree_with_keys(
    Twice, lambda node: ([("k", child) for child in node], None), lambda _, items: Twice(items)
)


@pytest.mark.parametrize(
    ("tree", "names"),
    [
        (np.zeros(()), ["0"]),
        ({"a": [0.0, (1.0,)], "b.c": 2.0}, ["a.0", "a.1.0", "b.c"]),
        ({"a": {"b": 0.0}, "a.b": 1.0}, ["['a']['b']", "['a.b']"]),
        (OrderedDict([(1, 0.0), ("1", 1.0), ("[1]", 2.0)]), ["[1]+", "['1']", "[1]"]),
        ({"": 0.0, "\0": 1.0, "é": 2.0, "\ud800": 3.0}, ["['']", r"['\x00']", "é", r"['\ud800']"]),
        (Twice([0.0, 1.0]), ["k", "k+"]),
    ],
)
def test_names_are_unique_and_survive_a_checkpoint(tree, names, tmp_path):
    optimizer, other = SGD(tree), SGD(jax.tree.map(lambda leaf: np.array(9.0), tree))
    assert list(optimizer.parameter_names) == names
    optimizer.save_checkpoint(tmp_path / "file")
    other.load_checkpoint(tmp_path / "file")
    assert other.parameters == tree


@every_place
@small_and_large
def test_arrays_handed_out_never_change(place, shape):
    """Whether the array itself is kept, or only something that shares its memory."""
    optimizer, ones = SGD(place(np.zeros(shape, "f")), learning_rate=1), np.ones(shape, "f")
    keepers = [
        lambda array: array,
        lambda array: array.addressable_shards[-1].data,
        lambda array: np.asarray(array.addressable_shards[0].data)[:, 1:],
        lambda array: jax.device_put(array, jax.devices("cpu")[1]),
        lambda array: np.full((), array.delete() or -optimizer.step_count),
    ]
    kept = [keep(optimizer.step(ones)[0]) for keep in keepers * 2]
    for _ in range(3):
        optimizer.step(ones)
    assert [np.unique(each).tolist() for each in kept] == [[-step] for step in range(1, 11)]


def test_a_small_array_is_copied_however_the_hosts_is_aligned():
    ones = [jnp.ones(size) for size in range(300, 100_000, 1999)]
    optimizer = SGD(ones)
    earlier = optimizer.parameters
    optimizer.step(ones)
    assert bits(earlier) == bits(ones)


@pytest.mark.parametrize("place", ["uncommitted", "replicated", "rows"])
@small_and_large
def test_donating_parameters_does_not_reach_the_optimizer(place, shape):
    ones = PLACES[place](np.ones(shape, "f"))
    optimizer, double = SGD(ones, learning_rate=1), jax.jit(lambda x: 2 * x, donate_argnums=0)
    doubled = [double(optimizer.step(ones)[0]) for _ in range(8)]
    assert [np.unique(each).tolist() for each in doubled] == [[-2 * step] for step in range(8)]
    assert (optimizer.parameters == -7).all()


@small_and_large
def test_a_dropped_array_lasts_until_the_computation_that_waits_to_read_it(shape):
    @jax.jit
    def read_late(array):
        delay = jax.lax.fori_loop(0, 2_000_000, lambda _, x: jnp.cos(x), array[0, 0])
        return jnp.where(delay < 2, array, 0)

    ones = np.ones(shape, "f")
    optimizer = SGD(jnp.zeros(shape), learning_rate=1)
    results = [read_late(optimizer.step(ones)[0]) for _ in range(4)]
    assert [np.unique(each).tolist() for each in results] == [[-1], [-2], [-3], [-4]]


def test_a_training_loop_takes_turns_between_two_buffers():
    gradient = jnp.ones(1 << 19)
    optimizer, addresses, obstacles = SGD(gradient), set(), []
    for _ in range(8):
        parameters, _ = optimizer.step(gradient)
        addresses.add(parameters.unsafe_buffer_pointer())
        obstacles.append(np.empty(gradient.nbytes + 64, np.uint8))  # takes what malloc got back
    assert len(addresses) == 2


def deleted():
    array = jnp.ones(())
    array.delete()
    return array


def unreduced():
    with jax.set_mesh(mesh(AxisType.Explicit)):
        vector = jax.device_put(np.ones(2, "f"), P("x"))
        return jnp.einsum("i,i->", vector, vector, out_sharding=P(unreduced={"x"}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"extra": 1.0}, "structure of the parameters.*extra"),
        (lambda: {"layers": None}, "structure of the parameters.*list"),
        (lambda: {"scale": jnp.ones(1)}, r"'scale' has shape \(1,\), not \(\)"),
        (lambda: {"scale": jnp.ones((), int)}, "'scale' is int32"),
        (lambda: {"scale": deleted()}, "'scale'.*deleted"),
        (lambda: {"scale": unreduced()}, "'scale'.*unreduced"),
    ],
)
def test_bad_gradients_are_refused_by_cause(change, message):
    optimizer = Adam(random_tree(0))
    before = everything(optimizer)
    with pytest.raises(InvalidArgumentError, match=message):
        optimizer.step(random_tree(1) | change())
    assert everything(optimizer) == before


@pytest.mark.parametrize(
    ("leaf", "message"),
    [
        (deleted, "'w'.*deleted"),
        (unreduced, "'w'.*unreduced"),
        (lambda: jax.ShapeDtypeStruct((2,), "f"), "'w'.*ShapeDtypeStruct is not"),
        (lambda: np.ma.ones(2), "'w'.*mask"),
        (lambda: jnp.arange(2), "at least one parameter"),
        (lambda: jnp.full(2, jnp.inf), "'w'.*inf"),
    ],
)
def test_bad_parameters_are_refused_by_cause(leaf, message):
    with pytest.raises((InvalidArgumentError, NonFiniteError), match=message):
        SGD({"w": leaf()})


def test_an_array_that_spans_processes_is_refused(monkeypatch):
    array = PLACES["rows"](GRID)
    monkeypatch.setattr(type(array), "is_fully_addressable", False)
    with pytest.raises(InvalidArgumentError, match=r"'w'.*not fully addressable"):
        SGD({"w": array})


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.grad])
def test_use_under_a_transformation_is_refused(transform):
    ones = jnp.ones(2)
    optimizer = SGD(ones)
    for function in (optimizer.step, lambda _: optimizer.step(ones), SGD):
        with pytest.raises(InvalidArgumentError, match="jit, grad, vmap"):
            transform(function)(ones)
    assert bits(optimizer.parameters) == bits(ones)
