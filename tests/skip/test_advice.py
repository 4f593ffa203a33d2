"""A run that dies is told of the switch only if that would have passed its failure."""

import pytest

from support import processes

pytestmark = pytest.mark.needs("linux")

SOURCE = """
    import math, sys, torch
    from support.forking import in_a_child

    class Numbers(torch.utils.data.Dataset):
        __len__ = lambda _: 9

        def __getitem__(self, index):
            fail("loading", index)
            if (HOW, index) == ("timeout", 5):
                raise TimeoutError
            return torch.tensor([math.nan if (HOW, index) == ("nan", 5) else index])

    def fail(how, index):
        assert (HOW, index) != (how, 5)

    def validate():
        for index, _ in enumerate(torch.utils.data.DataLoader(Numbers())):
            fail("validation", index)

    if HOW := in_a_child(sys.argv[1:]):
        weight = torch.nn.Parameter(torch.ones(1))
        optimiser = torch.optim.SGD([weight], 0.01)
        for index, x in enumerate(torch.utils.data.DataLoader(Numbers())):
            assert weight.isfinite()
            loss = (weight * x).sum()
            fail("forward", index)
            if (HOW, index) == ("cuda", 5):
                raise RuntimeError("CUDA error: device-side assert triggered")
            if HOW == "saving":
                torch.save(weight, "no/such/folder.pt")
            loss.backward()
            optimiser.step()
            fail("logging", index)
        with torch.no_grad():
            validate()
"""

ADVICE = {
    "loading": "TRITONSAFE_SKIP=10 would have left the sample out.",
    "forward": "TRITONSAFE_SKIP=10, under `tritonsafe run`, would have dropped the step.",
    "nan": "TRITONSAFE_SKIP=10 would have skipped that step.",
    **dict.fromkeys(("timeout", "cuda", "saving", "logging", "validation")),
}


def test_advice(tmp_path):
    processes.write(tmp_path, {"script.py": SOURCE})
    processes.python("script.py", *ADVICE, cwd=tmp_path)
    for how, advice in ADVICE.items():
        _, after = (tmp_path / how / "rank0.err").read_text().split("Traceback")
        lines = [x for x in after.splitlines() if "TRITONSAFE_SKIP" in x]
        assert lines == ([f"tritonsafe: {advice}"] if advice else []), after
