"""Do the fake kernels of the operators that a backward calls describe their real kernels?"""

from opwright.auditing.calls import Call, Change
from opwright.auditing.checks.backward import backward
from opwright.auditing.checks.declaring import TRAINING, check
from opwright.auditing.checks.fakes import fake, of_inner_operators
from opwright.auditing.inputs.layouts import contiguous, relayouts
from opwright.auditing.oracles.gradients import Pullback, pullback
from opwright.auditing.trial import Trial


@check(
    "backward_fake",
    "A compiled backward trusts the fake kernel of each operator that it calls. " + fake.hint,
    needs=backward,
    follows=(fake,),
    about_values=False,
    level=TRAINING,
    traces=True,
)
def backward_fake(trial: Trial) -> str:
    subject = trial.subject
    extended: dict[Call, Pullback] = {}  # calls that also hold the incoming gradients

    def forms() -> list[Call]:
        for sample in trial.samples:
            gradients = pullback(subject, contiguous(sample))
            extended.update(dict.fromkeys(relayouts(gradients.call), gradients))
        dtypes = [run.call for run in trial.inputs.forms if Change.LAYOUT not in run.call.changes]
        return [*extended, *dtypes[1:], *trial.others_for_derivatives]

    def run(call: Call) -> object:
        return extended[call](call) if call in extended else pullback(subject, call)

    return of_inner_operators(trial, "its backward", run, forms)
