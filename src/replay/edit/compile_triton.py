"""Compiles one kernel of a Triton file as a captured launch had it. kspy runs this with the user's Python.

It takes a folder that holds request.json, and writes kernel.cubin and answer.json there.
"""

import ast
import collections
import json
import re
import sys
import traceback
import types
from pathlib import Path

TYPES = {
    "bool": "u1",
    "signed char": "i8",
    "short": "i16",
    "int": "i32",
    "long": "i64",
    "unsigned char": "u8",
    "unsigned short": "u16",
    "unsigned int": "u32",
    "unsigned long": "u64",
    "__half": "fp16",
    "__nv_bfloat16": "bf16",
    "float": "fp32",
    "double": "fp64",
    "__nv_fp8_e4m3": "fp8e4nv",
    "__nv_fp8_e5m2": "fp8e5",
    "c10::Float8_e4m3fnuz": "fp8e4b8",
    "c10::Float8_e5m2fnuz": "fp8e5b16",
}
OPTIONS = ("num_warps", "num_ctas", "num_stages", "maxnreg", "enable_fp_fusion")
IMPORTS = (ast.Import, ast.ImportFrom)


class Refusal(Exception):
    pass


def is_jit(decorator):
    return ast.unparse(decorator).split("(")[0].endswith("jit")


def name_of(alias):
    return alias.asname or alias.name.split(".")[0]


def bound_by(node):
    if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
        return {node.name}
    if isinstance(node, IMPORTS):
        return set(map(name_of, node.names))
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return {node.id}
    if isinstance(node, (ast.comprehension, ast.Lambda)):
        return set()
    return set().union(*map(bound_by, ast.iter_child_nodes(node)))


def used_by(node):
    used = set().union(*map(used_by, ast.iter_child_nodes(node)))
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        return {node.id}
    if isinstance(node, ast.FunctionDef):
        own = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
        return used - own.union(*map(bound_by, node.body))
    return used


def needed_statements(tree, kernel, names):
    """The kernel and what it names, however indirectly. The rest of the file may be a whole program."""
    needed, kept = used_by(kernel) | names | {"*", "annotations"}, {kernel}
    while more := {
        each for each in tree.body if each not in kept and bound_by(each) & needed - {kernel.name}
    }:
        kept |= more
        needed = needed.union(*map(used_by, more))
    statements = [each for each in tree.body if each in kept]
    for each in statements:
        if isinstance(each, IMPORTS):
            each.names = [alias for alias in each.names if name_of(alias) in needed]
    return statements if kernel in statements else [*statements, kernel]


def parse(path):
    """The file, and its kernels by name. Autotuners are left out: the capture has their choice."""
    tree, kernels = ast.parse(path.read_bytes(), str(path)), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and any(map(is_jit, node.decorator_list)):
            node.decorator_list = list(filter(is_jit, node.decorator_list))
            kernels[node.name] = node
    return tree, kernels


def execute(path, statements):
    module = sys.modules["edited"] = types.ModuleType("edited")
    root = path.parent
    while (root / "__init__.py").exists():
        root = root.parent
    module.__file__, module.__package__ = str(path), ".".join(path.parent.relative_to(root).parts)
    sys.path.insert(0, str(root))
    exec(compile(ast.Module(statements, []), str(path), "exec"), vars(module))
    return vars(module)


def value_of(constant):
    if "values" in constant:
        return tuple(constant["values"])
    return tuple(map(value_of, constant["fields"])) if "fields" in constant else constant.get("value")


def given_value(text):
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def flattened(value):
    return [leaf for each in value for leaf in flattened(each)] if isinstance(value, tuple) else [value]


class Signature:
    """What Triton's launcher would work out from the arguments."""

    def __init__(self, request, constants):
        self.entries = {entry.get("name", ""): entry for entry in request["entries"]}
        self.params = list(map(bytes.fromhex, request["params"]))
        self.constants = constants
        self.constexprs, self.attributes, self.offsets = {}, {}, []

    def follow_renames(self, names):
        """If as many parameters are new as have gone, they are taken for the same, in order."""
        hidden = ("global_scratch", "profile_scratch")
        gone = [name for name in self.entries if name.isidentifier() and name not in (*names, *hidden)]
        new = [
            name for name in names if name not in self.entries | self.constants and not self.parts_of(name)
        ]
        if len(gone) == len(new):
            self.entries |= {name: self.entries[gone[at]] for at, name in enumerate(new)}

    def numbers(self, entry):
        start = entry["offset"]
        return {
            int.from_bytes(each[start : start + entry["size"]], "little", signed=True) for each in self.params
        }

    def parts_of(self, name):
        found = (
            re.match(re.escape(name) + r"(\.\w+|\[\d+\])", each) for each in [*self.entries, *self.constants]
        )
        return list(dict.fromkeys(match[1] for match in found if match))

    def add_descriptor(self, name):
        spelled = self.constants.get(name) or self.entries.get(name, {}).get("type", "")
        if not str(spelled).startswith("tensordesc"):
            raise Refusal(
                f"the capture lacks the type of the descriptor {name}. Give it as in "
                f"--constant '{name}=tensordesc<fp16[64, 32]>'"
            )
        self.offsets += [
            each["offset"] for key, each in self.entries.items() if (key + ".").startswith(name + ".")
        ]
        return spelled

    def add_passed(self, name, path, parameter):
        entry = self.entries[name]
        spelled = entry.get("type", "")
        element = TYPES.get(spelled.removesuffix("*").removesuffix(" const"))
        if element is None:
            raise Refusal(f"the capture has no Triton type for {name}")
        is_pointer = spelled.endswith("*")
        if parameter.is_constexpr:
            if is_pointer or element[0] not in "iu" or len(self.numbers(entry)) > 1:
                raise Refusal(f"{name} has become a constexpr. Give it with --constant {name}=VALUE")
            (self.constexprs[path],) = self.numbers(entry)
            return "constexpr"
        may_specialize = not (parameter.do_not_specialize or parameter.do_not_specialize_on_alignment)
        is_whole = is_pointer or element in ("i32", "i64", "u32", "u64")
        if may_specialize and is_whole and all(number % 16 == 0 for number in self.numbers(entry)):
            self.attributes[path] = [["tt.divisibility", 16]]
        self.offsets.append(entry["offset"])
        return "*" * is_pointer + "k" * spelled.endswith(" const*") + element

    def add(self, name, path, parameter):
        """Returns the argument's type."""
        parts = self.parts_of(name)
        if f"{name}.shape[0]" in self.entries and f"{name}.strides[0]" in self.entries:
            return self.add_descriptor(name)
        if name in self.constants:
            self.constexprs[path] = self.constants[name]
            return "constexpr"
        if name in self.entries:
            return self.add_passed(name, path, parameter)
        if parts and parts[0].startswith("["):
            return tuple(self.add(f"{name}[{at}]", (*path, at), parameter) for at in range(len(parts)))
        if parts:
            kind = collections.namedtuple("Fields", [part[1:] for part in parts])
            return kind(*(self.add(name + part, (*path, at), parameter) for at, part in enumerate(parts)))
        if not parameter.has_default:
            raise Refusal(f"the captured launch has no argument {name}. Give it with --constant {name}=VALUE")
        self.constexprs[path] = getattr(parameter.default, "value", parameter.default)
        return "constexpr"


def load(request):
    """The kernel and its constants. Nothing if the file has no kernel of that name."""
    import triton.language as tl

    path = Path(request["file"])
    tree, kernels = parse(path)
    if request["name"] not in kernels:
        return None, sorted(kernels)
    constants = {each["name"]: value_of(each) for each in request["constants"]}
    given = {name: given_value(text) for name, _, text in (each.partition("=") for each in request["given"])}
    # A log has only the name of a type or a function. It is text if the file has it in quotes.
    quoted = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    names = {
        each for each in flattened((*constants.values(), *given.values())) if isinstance(each, str)
    } - quoted
    importable = {name for each in tree.body if isinstance(each, IMPORTS) for name in bound_by(each)}
    functions = names & (set(kernels) | importable)
    scope = execute(path, needed_statements(tree, kernels[request["name"]], functions))
    dtypes = tl.dtype.SINT_TYPES + tl.dtype.UINT_TYPES + tl.dtype.FP_TYPES

    def revived(value):
        if isinstance(value, tuple):
            return tuple(map(revived, value))
        if value in functions:
            return scope[value]
        return tl.dtype(value) if value in names and value in dtypes else value

    kernel = scope[request["name"]]
    for name in given:
        if re.split(r"[.\[]", name)[0] not in (*kernel.arg_names, *OPTIONS):
            raise Refusal(
                f"{request['name']} has no parameter {name}, and that is none of {', '.join(OPTIONS)}"
            )
    return kernel, {name: revived(value) for name, value in (constants | given).items()}


def build(request, folder):
    try:
        import triton
        from triton.backends.compiler import GPUTarget
    except ImportError as error:
        raise Refusal(
            f"{sys.executable} cannot import Triton ({error}). Choose another with --python"
        ) from error
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 3):
        raise Refusal(f"it takes Triton 3.3 or later, and not {triton.__version__}. Give a cubin instead")
    kernel, constants = load(request)
    if kernel is None:
        return {"kernels": constants}
    signature = Signature(request, constants)
    signature.follow_renames(kernel.arg_names)
    spelled = {each.name: signature.add(each.name, (each.num,), each) for each in kernel.params}
    source = triton.compiler.ASTSource(kernel, spelled, signature.constexprs, signature.attributes)
    options = {name: constants[name] for name in OPTIONS if name in constants}
    compiled = triton.compile(source, GPUTarget("cuda", request["architecture"], 32), options)
    (folder / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    facts = {
        name: getattr(compiled.metadata, name, 0)
        for name in ("name", "shared", "num_ctas", "global_scratch_size")
    }
    return facts | {"offsets": signature.offsets}


def main():
    folder = Path(sys.argv[1])
    try:
        answer = build(json.loads((folder / "request.json").read_text()), folder)
    except Refusal as refusal:
        answer = {"error": str(refusal)}
    except Exception as error:
        # Triton's own frames say nothing of the kernel. Its errors quote the source.
        while error is not None:
            print("".join(traceback.format_exception_only(type(error), error)), end="", file=sys.stderr)
            error = error.__cause__
        answer = {"error": "it does not compile"}
    (folder / "answer.json").write_text(json.dumps(answer))


main()
