"""Every model inherits a contract suite."""

from typing import ClassVar

from contract import HeadContract, ModelContract, PipelineContract
from helpers import SHALLOW

import leafspot
from leafspot import recipes
from leafspot.models.base import BaseModel


class DetectorSettings:
    model_class = leafspot.ImprovedFasterRCNN
    arguments = SHALLOW | {"width": 16, "hidden": 32}
    predict_options: ClassVar = {"score_threshold": 0}


class ClassifierSettings:
    def convert_data(self, data):
        return data.crops()


class TransferSettings(ClassifierSettings):
    model_class = leafspot.TransferClassifier
    arguments = SHALLOW | {"image_size": 48, "views": 2}


class CompactSettings(ClassifierSettings):
    model_class = leafspot.CompactClassifier
    arguments: ClassVar = {"widths": [8, 8], "image_size": 32}


class TestSoftmaxDetector(DetectorSettings, HeadContract): ...


class TestFrozenClassifier(TransferSettings, HeadContract): ...


class TestGradualClassifier(TransferSettings, HeadContract):
    arguments = TransferSettings.arguments | {"mode": "gradual"}


class TestFinetunedClassifier(TransferSettings, HeadContract):
    arguments = TransferSettings.arguments | {"mode": "finetune"}


class TestCompactClassifier(CompactSettings, HeadContract): ...


class TestLeafLocator(ModelContract):
    model_class, has_head = leafspot.LeafLocator, False
    predict_options = DetectorSettings.predict_options

    def make_model(self, class_names, **arguments):
        return self.model_class(**SHALLOW, width=16, anchor_sizes=(16, 32), **arguments)


class TestChanVeseSegmenter(PipelineContract):
    model_class, has_head, trained_stage_name = leafspot.ChanVeseSegmenter, False, None

    def make_model(self, class_names, **arguments):
        return self.model_class(**arguments)

    def get_fit_target(self, model):
        return None


class TestFieldDiagnoser(PipelineContract):
    model_class, trained_stage_name = leafspot.FieldDiagnoser, "classifier"

    def make_model(self, class_names, **arguments):
        classifier = TestCompactClassifier().make_model(class_names, **arguments)
        return self.model_class(None, leafspot.ChanVeseSegmenter("grey", iterations=20), classifier)

    def convert_data(self, data):
        return data.photo_labels()


class TestSeverityEstimator(PipelineContract):
    model_class, trained_stage_name = leafspot.SeverityEstimator, "detector"

    def make_model(self, class_names, **arguments):
        detector = TestSoftmaxDetector().make_model(class_names, **arguments)
        return self.model_class(detector, pixels_per_mm=4)

    def get_fit_target(self, model):
        return model.detector


class TestTeaDetector(DetectorSettings, HeadContract):
    arguments = DetectorSettings.arguments | {"loss": "rank_sort"}
    model_class = recipes.TeaDetector


class TestMaizeDetector(DetectorSettings, ModelContract):
    arguments = DetectorSettings.arguments | {"pyramid": False, "roi_pooling": "max"}
    model_class = recipes.MaizeDetector


class TestMaizeTransfer(TransferSettings, ModelContract):
    model_class = recipes.MaizeTransfer


class TestMaizeScratch(CompactSettings, ModelContract):
    model_class = recipes.MaizeScratch


class TestRiceCNN(CompactSettings, ModelContract):
    model_class = recipes.RiceCNN


def test_every_public_model_has_a_contract_suite():
    values = [getattr(package, name) for package in (leafspot, recipes) for name in package.__all__]
    classes = {v for v in values if isinstance(v, type) and issubclass(v, BaseModel)}
    suites = [suite for name, suite in globals().items() if name.startswith("Test")]
    assert {suite.model_class for suite in suites} == classes - {BaseModel}
