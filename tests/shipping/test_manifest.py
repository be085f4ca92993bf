"""Each template's `template.toml` agrees with its files, and is all that the commands go by."""

import re
from pathlib import Path

import pytest
from sandbox import files, new, plain_copy

from opwright.cli import main
from opwright.emulator.cuda.tokens import Code
from opwright.new import project, sources
from opwright.new.manifest import Template
from opwright.templates import TEMPLATES

all_templates = pytest.mark.parametrize("template", [*map(Template, TEMPLATES)], ids=TEMPLATES)
HEADERS = (".h", ".cuh", ".hpp")


def defined(text):
    """The macros of a header, and the names that it defines in its named namespaces."""
    plain = re.sub(r"(?m)\\\n|^template <.*>$", "", text.decode())
    code = Code(plain)

    def inside(first):
        is_named = False  # whether the definition that is being read has shown its name
        for i in code.outermost(first):
            if code[i] == "{" and code[i - 2] == "namespace":
                yield from inside(i + 1)
            if code[i] in (";", "{"):
                is_named = False
            elif not is_named and code[i].isidentifier() and code[i + 1] in ("(", "=", "{"):
                is_named = not re.match("alignas|__|namespace|decltype", code[i])
                if is_named and code[i - 1] != "namespace":
                    yield code[i]

    return {*inside(0), *re.findall(r"^#define (\w+)", plain, re.M)}


@all_templates
def test_every_example_is_listed_with_all_its_files(template):
    index = template.files[template.index]
    assert sorted(map(template.entry, template.examples)) == re.findall(
        rb"(?m)^(?:from \.|[a-z]\w*: ).*\n", index
    )
    for stem, example in template.examples.items():
        named = [path for path in template.files if re.match(rf"(test_)?{stem}[._]", path.name)]
        assert sorted(example.files) == sorted(named) and example.shows


@all_templates
def test_an_example_needs_what_it_includes_and_imports(template):
    bare = template.select([])
    assert sources.needed(bare, template.support).keys() <= bare.keys()
    for example in template.examples.values():
        assert set(example.needs) == sources.needed(example.files, template.support).keys() - bare


@all_templates
def test_the_names_of_each_shared_header_are_listed(template):
    headers = {path: text for path, text in template.support.items() if path.suffix in HEADERS}
    assert template.defines == {path: defined(text) for path, text in headers.items()}


@all_templates
def test_a_copy_would_share_no_definition_with_its_example(template):
    """Of two inline functions with one name, the linker would keep one for both operators. So each
    must hold the stem, which `opwright add` replaces, or be in an unnamed namespace."""
    for stem, example in template.examples.items():
        for path in (path for path in example.files if path.suffix in HEADERS):
            for name in defined(example.files[path]):
                assert stem.replace("_", "") in name.lower().replace("_", ""), path


def test_the_wording_of_a_readme_does_not_matter(tmp_path, monkeypatch, capsys):
    def written(folder):
        found = files(new("my-ops", folder, "triton", "rms_norm"))
        with pytest.raises(SystemExit):
            main(["add", "--help"])
        return found, capsys.readouterr().out.replace(str(folder), "")

    before, printed = written(tmp_path / "before")
    copy, path_of = plain_copy("triton", tmp_path), project.template_path
    (copy / "README.md").write_text("No table, and no commands.\n")
    monkeypatch.setattr(project, "template_path", lambda t: copy if t == "triton" else path_of(t))
    after, printed_after = written(tmp_path / "after")
    assert [path for path in before if before[path] != after[path]] == [Path("README.md")]
    assert printed_after == printed
