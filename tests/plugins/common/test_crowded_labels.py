"""The check of a data set's labels, on records that a user's own subclass has made."""

from types import SimpleNamespace

import numpy as np
import pytest

from tritonsafe_plugins.detectron2 import samples as detectron2
from tritonsafe_plugins.mmdet import samples as mmdet
from tritonsafe_plugins.ultralytics import samples as ultralytics

WARNING = "crowded.jpg (10,000 boxes)"


@pytest.mark.parametrize("width", [None, "640", 640.0])
@pytest.mark.parametrize("check", [mmdet.check_labels, lambda x: detectron2.check_labels(list, x)])
def test_an_odd_size_does_not_end_it(check, width, capsys):
    def record(name, count):
        objects = dict.fromkeys(("instances", "annotations"), [{}] * count)
        return {"file_name": name, "width": width, "height": width, **objects}

    check([record("calm.jpg", 1), record("crowded.jpg", 10_000)])
    assert WARNING in capsys.readouterr().err


@pytest.mark.parametrize("shape", [None, (32, 32, 3), np.array([32, 32])])
def test_nor_does_an_odd_shape(shape, capsys):
    label = {"im_file": "crowded.jpg", "shape": shape, "cls": np.zeros((10_000, 1))}
    ultralytics.check_labels(id, SimpleNamespace(labels=[label]))
    assert WARNING in capsys.readouterr().err
