"""What the reader and the watch see of torch's tensors, with and without a map of their headers."""

import weakref

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

import pyrift
from pyrift._arrays import reader, torch_private
from pyrift._arrays.reader import locate_plain
from pyrift._arrays.watch import Change, TensorWatch
from pyrift._ffi.native import lib
from pyrift.torch._tensors import native_device


@pytest.fixture(params=["mapped", "unmapped"])
def headers(request, monkeypatch):
    if request.param == "unmapped":
        monkeypatch.setattr(torch_private, "map_headers", lambda: None)
    reader._ways.clear()
    yield request.param
    reader._ways.clear()


class Tagged(torch.nn.Parameter):
    pass


class Intercepting(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        return super().__torch_function__(function, types, arguments, keywords)


def test_the_headers_are_mapped_in_any_mode():
    """Or every step would be slower, unnoticed."""
    known = torch_private.map_headers()
    with FakeTensorMode(), torch.device("meta"), torch.inference_mode():
        assert torch_private.map_headers.__wrapped__() == known is not None


LAYOUTS = {  # the places of a header, a storage, the keys, the data and the capacity
    "the capacity comes first": lambda _, h, s, k, d, c: (h, s, k, c, d),
    "the keys come first": lambda _, h, s, k, d, c: (h, k, s, d, c),
    "the type comes after the keys": lambda _, h, s, k, d, c: (h, s, k - 2, d, c),
    "the samples differ": lambda x, h, s, k, d, c: (h, s, k + x.is_neg(), d, c),
    "one lacks a number": lambda x, *places: (
        torch_private._word_with(1, id(x), 0) if x.is_neg() else places
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_headers_that_the_reader_would_misread_are_not_mapped(monkeypatch, layout):
    find = torch_private._places_in
    monkeypatch.setattr(torch_private, "_places_in", lambda x: LAYOUTS[layout](x, *find(x)))
    assert torch_private.map_headers.__wrapped__() is None


def test_a_torch_without_the_exchange_api_is_read_in_python(monkeypatch, headers):
    monkeypatch.delattr(torch.Tensor, "__dlpack_c_exchange_api__")
    value = torch.zeros(3)
    assert locate_plain(value) is None
    optimizer = pyrift.SGD([value], learning_rate=1)
    optimizer.step([torch.ones(3)])
    value.data = value.clone()
    optimizer.step([torch.ones(3)])
    assert value.tolist() == [-2] * 3


def test_plain_tensors_are_located(place, headers):
    whole = torch.ones(7, device=place)
    for tensor in (whole, whole[1:], torch.nn.Parameter(whole), Tagged(whole), whole[6]):
        row = tensor.data_ptr(), tensor.numel(), lib.RT_FLOAT32
        assert locate_plain(tensor) == (row, native_device(tensor.device))
    assert (reader.record_headers([whole]) is not None) == (headers == "mapped")


def resized(tensor, size):
    tensor.untyped_storage().resize_(size)
    return tensor


ODD = {
    "negated": torch._neg_view,
    "freed": lambda x: resized(x[1:], 0),
    "shrunk": lambda x: resized(x[1:], x.nbytes - 1),
    "transposed": torch.t,
    "sparse": torch.Tensor.to_sparse,
    "compressed": torch.Tensor.to_sparse_csr,
    "nested": lambda x: torch.nested.nested_tensor(list(x)),
    "meta": lambda x: x.to("meta"),
    "complex": torch.Tensor.cfloat,
    "float8": lambda x: x.to(torch.float8_e5m2),
    "zero": lambda x: torch._efficientzerotensor(x.shape),
    "functional": torch._to_functional_tensor,
    "wrapper": lambda x: TwoTensor(x, x),
    "intercepting": lambda x: x.as_subclass(Intercepting),
}


@pytest.mark.filterwarnings("ignore:.*(beta|prototype) sta")
@pytest.mark.parametrize("kind", ODD)
def test_odd_tensors_are_left(place, headers, kind):
    assert locate_plain(ODD[kind](torch.ones(2, 2, device=place))) is None


def test_the_wrappers_of_torch_func_are_left(place, headers):
    def total(x):
        assert locate_plain(x) is None
        return x.sum()

    for transform in (torch.func.vmap, torch.func.grad, torch.func.functionalize):
        transform(total)(torch.ones(2, 2, device=place))


def test_an_inference_tensor_is_read_as_any_other(place, headers):
    with torch.inference_mode():
        tensors = [torch.ones(2, 2, device=place)]
        assert locate_plain(tensors[0])[0][0] == tensors[0].data_ptr()
        watch = TensorWatch(tensors)
        tensors[0].t_()
    assert watch.change_in(tensors) is Change.REFORMED


def assign(change):
    return lambda x: setattr(x, "data", change(x.data))


CHANGES = {
    "written": (lambda x: x.add_(1), Change.NONE),
    "trained": (torch.Tensor.requires_grad_, Change.NONE),
    "same data": (assign(lambda x: x[...]), Change.NONE),
    "cloned": (assign(torch.clone), Change.MOVED),
    "grown": (lambda x: resized(x, 2 * x.nbytes), Change.MOVED),
    "swapped": (lambda x: torch.utils.swap_tensors(x, x.clone()), Change.MOVED),
    "transposed": (lambda x: x.transpose_(-1, -2), Change.REFORMED),
    "negated": (assign(torch._neg_view), Change.REFORMED),
    "retyped": (assign(lambda x: x.view(torch.bfloat16)), Change.REFORMED),
    "freed": (lambda x: resized(x, 0), Change.REFORMED),
    "shrunk": (lambda x: resized(x, x.nbytes - 1), Change.REFORMED),
    "reclassed": (lambda x: setattr(x, "__class__", Intercepting), Change.REFORMED),
}


@pytest.mark.parametrize("rank", [2, 6, 9])  # torch keeps 5 axes in the header; the reader takes 8
@pytest.mark.parametrize("kind", CHANGES)
def test_the_watch_tells_what_has_changed(place, headers, kind, rank):
    change, expected = CHANGES[kind]
    tensors = [torch.ones(3), torch.ones([2] * rank, dtype=torch.float16, device=place)]
    watch = TensorWatch(tensors)
    assert watch.change_in(tensors) is Change.NONE
    change(tensors[1])
    if rank == 9 and expected:
        expected = Change.REFORMED
    assert watch.change_in(tensors) is expected
    assert watch.change_behind(list(map(weakref.ref, tensors))) is expected


def test_a_lazy_clone_keeps_its_numbers(place):
    """The two share memory until torch is asked for the address of one."""
    tensors = [torch.ones(3, device=place)]
    watch, clone = TensorWatch(tensors), torch._lazy_clone(tensors[0])
    assert watch.change_in(tensors) is Change.MOVED
    assert tensors[0].data_ptr() != clone.data_ptr()


def test_a_tensor_that_has_died_is_a_change(headers):
    tensors = [torch.ones(3)]
    watch, references = TensorWatch(tensors), [weakref.ref(tensors[0])]
    assert watch.change_behind(references) is Change.NONE
    tensors.clear()
    assert watch.change_behind(references) is Change.REFORMED
