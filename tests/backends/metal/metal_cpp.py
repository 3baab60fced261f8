"""Compares kernels/metal/messages.h with metal-cpp, Apple's own listing of the same calls."""

import re
import sys
import zipfile

from tests.support import builds

WHEEL = "mlx-metal==0.32.5"  # which carries metal-cpp

# Types that are passed alike. Enums stand for the integer that they are declared over.
SAME = {"NSUInteger": "unsigned", "NSInteger": "signed", "uint64_t": "unsigned", "BOOL": "bool"}
SAME |= {"id": "pointer", "SEL": "pointer"}
# metal-cpp keeps NSObject's methods in two templates.
CLASSES = {"NSReferencing": "NSObject"}

METHOD = re.compile(
    r"_INLINE (?P<result>[^\n(]*?) ?\b(?P<owner>(?:NS|MTL)::\w+)(?:<[^>]*>)?::\w+\((?P<types>.*)\)"
    r"(?: const)?\n\{\n[^}]*?_PRIVATE_SEL\((?P<key>\w+)\)"
)


def headers():
    directory = builds.ROOT / "build" / WHEEL
    if not list(directory.glob("*.whl")):
        platform = "--platform=macosx_14_0_arm64", "--only-binary=:all:", "--no-deps"
        builds.run(sys.executable, "-m", "pip", "download", *platform, "-d", directory, WHEEL)
    with zipfile.ZipFile(next(directory.glob("*.whl"))) as wheel:
        names = [name for name in wheel.namelist() if re.search(r"/metal_cpp/.*\.hpp$", name)]
        return "\n".join(wheel.read(name).decode() for name in names)


class Reference:
    def __init__(self, text):
        self.constants, self.kinds = {}, SAME.copy()
        enums = r"_(NS|MTL)_(?:ENUM|OPTIONS)\(([\w:]+), (\w+)\)\s*\{(.*?)\};"
        for prefix, base, name, body in re.findall(enums, text, re.DOTALL):
            self.kinds[prefix + name] = self.kind_of(base)
            for member, value in re.findall(r"(\w+) = (\d+),", body):
                self.constants[prefix + member] = int(value)
        selectors = dict(re.findall(r'_DEF_SEL\((\w+),\s*"([\w:]+)"\)', text))
        self.methods = set()
        for method in METHOD.finditer(text):
            owner = method["owner"].replace("::", "")
            types = [re.sub(r"\w+$", "", each) for each in method["types"].split(",") if each]
            kinds = [self.kind_of(each, owner[:2]) for each in (method["result"], *types)]
            self.methods.add((CLASSES.get(owner, owner), selectors.get(method["key"]), *kinds))

    def kind_of(self, c_type, namespace=""):
        name = re.sub(r"const |::|\s", "", c_type)
        if "*" in name:
            return "pointer"
        if namespace == "NS" and not name.startswith("NS") and name[0].isupper():
            name = name if name in self.kinds else "NS" + name
        return self.kinds.get(name, name)

    def mismatches(self, header):
        """The names of the constants and messages that metal-cpp does not have as they stand."""
        constants = re.findall(r"^ +(\w+) = (\d+)", header, re.MULTILINE)
        rows = re.findall(r"^ +X\((.*?)\)", header.replace("\\\n", "\n"), re.MULTILINE | re.DOTALL)
        assert constants and len(rows) == header.count('"') // 2
        wrong = [name for name, value in constants if self.constants.get(name) != int(value)]
        for row in rows:
            name, owner, selector, *types = (field.strip() for field in row.split(","))
            kinds = tuple(map(self.kind_of, types))
            kinds += ("pointer",) * (name in ("alloc", "responds_to"))  # these take the receiver
            if (owner, selector.strip('"'), *kinds) not in self.methods:
                wrong.append(name)
        return wrong
