import pytest

from support import processes
from tritonsafe._settings import Settings, parse


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        *(("verify", text, True) for text in ("1", "TRUE", " Yes ", "on")),
        *(("verify", text, False) for text in ("0", "Off", "")),
        ("disable", " ON", True),
        ("disable", "0", ()),
        *(("report", text, None) for text in ("0", "False", "off")),
        *(("guard", text, ()) for text in ("0", "no")),
        (
            "disable",
            "MMDet, RPN.label_and_sample_anchors,",
            ("mmdet", "rpn.label_and_sample_anchors"),
        ),
        *(("cache", text, value) for text, value in (("0", False), ("On", True))),
        ("backend", " Triton ", "triton"),
        ("scratch_mb", "1.5", 1.5),
    ],
)
def test_any_case_and_stray_spaces(name, text, value):
    assert parse({f"TRITONSAFE_{name.upper()}": text}) == (Settings(**{name: value}), [])


@pytest.mark.parametrize(
    ("variable", "text", "expected"),
    [
        ("TRITONSAFE_BACKEND", "cuda", "one of auto, triton, torch"),
        ("TRITONSAFE_ON_REPAIR", "log", "one of warn, silent, raise"),
        ("TRITONSAFE_VERIFY", "2", "one of 1, true, yes, on"),
        *(
            ("TRITONSAFE_SCRATCH_MB", text, "a number of megabytes")
            for text in ("1GB", "0", "nan", "inf")
        ),
        ("TRITONSAFE_GUARD", "1", "module or package names"),
        ("TRITONSAFE_GUARD", "utils/loss.py", "module or package names"),
        ("TRITONSAFE_BACKND", "torch", "the settings are TRITONSAFE_DISABLE, TRITONSAFE_BACKEND"),
    ],
)
def test_a_mistake_gets_the_valid_choices_and_the_default(variable, text, expected):
    settings, (problem,) = parse({variable: text})
    assert settings == Settings() and problem.startswith(variable) and expected in problem


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"TRITONSAFE_BACKEND": "%s gpu"}, "TRITONSAFE_BACKEND='%s gpu' is not valid"),
        (
            {"TRITONSAFE_DISABLE": "mmdetection"},
            "names 'mmdetection', which is not a plugin or a patch",
        ),
    ],
)
def test_a_warning_in_training_and_an_error_in_the_command_line(variables, message):
    assert (
        processes.python(
            "-W",
            "error",
            "-c",
            "import warnings; warnings.simplefilter('ignore'); import torch",
            **variables,
        ).stderr.count(message)
        == 1
    )
    done = processes.python("-m", "tritonsafe", "status", check=False, **variables)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr
