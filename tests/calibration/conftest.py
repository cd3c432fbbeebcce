import json

import pytest

from distq.calibration.corpus import Reader
from distq.events import Info, Notice
from distq.settings.data import DataSettings
from distq.sources.locating import locate


def _settings(data):
    return data if isinstance(data, DataSettings) else DataSettings(data=data)


class Listening(Reader):
    """A reader that keeps what it said, and takes `--data` as text too."""

    def __init__(self, model):
        self.said = ""
        super().__init__(locate(str(model)), False, self._hear)

    def for_calibration(self, data, *rest, **more):
        return super().for_calibration(_settings(data), *rest, **more)

    def for_scoring(self, data, *rest, **more):
        return super().for_scoring(_settings(data), *rest, **more)

    def _hear(self, event):
        if isinstance(event, Info | Notice):
            self.said += event.text + "\n"

    def texts(self, corpus):
        return [self.tokenizer.decode(window[window >= 0].tolist()) for window in corpus.windows]


@pytest.fixture(autouse=True)
def no_hub(tmp_path_factory, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))


@pytest.fixture
def listening():
    return Listening


@pytest.fixture
def reader(make_model):
    return Listening(make_model(chat=True))


@pytest.fixture
def jsonl(tmp_path):
    def write(name, rows):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(path)

    return write
