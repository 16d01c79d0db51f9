"""Rules for the text of the kernels, which the compiler does not check."""

import re

import pytest

from rawkernels.cuda import compiler

SOURCES = sorted(compiler.SOURCES.glob("*/*.cu"))
# Once each bracket is an @: a statement that starts with a call or an assignment, and goes on past a comma.
CHAIN = re.compile(r"[;{}@]\s*(?:do |else )?\w[\w.:<>@]*(?:@| [-+*^]?= [^;{},]+),[^;{}]*;")
INNERMOST = re.compile(r"\([^()\[\]]*\)|\[[^()\[\]]*\]")


def code_of(text):
    return re.sub(r'//.*|"(?:\\.|[^"\\\n])*"', "", text)


def chained_statements(text):
    code, found, collapsed = re.sub(r"<\w+(?:, \w+)+>", "", code_of(text)), set(), True
    while collapsed:
        for piece in [code, *INNERMOST.findall(code)]:  # a bracket may hold a lambda
            found.update(chain for chain in CHAIN.findall(piece) if not re.search(r"[()\[\]]", chain))
        code, collapsed = INNERMOST.subn("@", code)
    return found


@pytest.mark.parametrize(
    "statement",
    ["wait<0>(), f(s);", "if (a) x[i] = 1, __syncwarp();", "each([&] { m.ring[0].wait(s), take(); });"],
)
def test_a_comma_operator_is_noticed(statement):
    assert chained_statements(f"void f() {{ {statement} }}")


def test_one_statement_does_one_thing():
    paths = *compiler.SOURCES.glob("*/*"), *compiler.SOURCES.with_name("sycl_src").glob("*.?pp")
    found = {path.name: chained_statements(path.read_text("utf-8")) for path in paths}
    assert {name: chains for name, chains in found.items() if chains} == {}


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.stem)
def test_each_declared_constant_is_used(path):
    texts = compiler.read_sources(path.stem)
    assert compiler.declared_constants(texts) <= set(re.findall(r"\w+", code_of("\n".join(texts.values()))))
