"""Shows the exercises of `opwright exercise`: one on the page that teaches it, and all together."""

import re

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

from opwright.exercises.catalogue import Exercise, exercises
from scripts.sources import ROOT
from sphinxext.site import terminal
from sphinxext.site.labels import raw
from sphinxext.steps import Commands, File

DIRECTIVE = re.compile(r"^# \.\. exercise:: (\w+)$", re.M)


def setup(app: Sphinx) -> None:
    app.add_directive("exercise", ExerciseDirective)
    app.add_directive("exercises", ExercisesDirective)


def commands(name: str) -> str:
    start, check = f"opwright exercise {name}", f"opwright exercise {name} --check"
    return f"{start:{len(check)}}  # writes the file\n{check}  # after each edit"


class ExerciseDirective(SphinxDirective):
    required_arguments = 1

    def run(self) -> list[nodes.Node]:
        if self.arguments[0] not in exercises():
            raise self.error(f"there is no exercise {self.arguments[0]}")
        exercise = exercises()[self.arguments[0]]
        lead = f"**{exercise.title}**, one of the :doc:`exercises </docs/exercises>`. "
        return _shown(self, exercise, lead)


class ExercisesDirective(SphinxDirective):
    """For a MyST page."""

    def run(self) -> list[nodes.Node]:
        pages, sections = dict[str, str](), list[nodes.Node]()
        for script in ROOT.glob("tutorials/*/*.py"):
            self.env.note_dependency(str(script))
            names = DIRECTIVE.findall(script.read_text())
            pages |= dict.fromkeys(names, f"/course/{script.parent.name}/{script.stem}")
        for name, exercise in exercises().items():
            if name not in pages:
                raise self.error(f"no tutorial has `.. exercise:: {name}`")
            section = nodes.section("", nodes.title("", exercise.title), names=[name])
            self.state.document.note_implicit_target(section)
            section += _shown(self, exercise, f"Read first: {{doc}}`{pages[name]}`.\n\n")
            sections.append(section)
        return sections


def _shown(directive: SphinxDirective, exercise: Exercise, lead: str) -> list[nodes.Node]:
    """The texts of an exercise have only code in backticks, which rST and MyST read alike."""
    name, stub = exercise.stub.name, exercise.stub.read_text()
    return [
        *directive.parse_text_to_nodes(lead + exercise.task),
        *terminal.show(File(name, stub, None)),
        *terminal.show(Commands(commands(exercise.name), fails=False, is_shortened=False)),
        *_folded("Hint", directive.parse_text_to_nodes(exercise.hint)),
        *_folded("Answer", terminal.show(File(name, exercise.solved(), stub))),
    ]


def _folded(title: str, content: list[nodes.Node]) -> list[nodes.Node]:
    return [raw(f'<details class="folded"><summary>{title}</summary>'), *content, raw("</details>")]
