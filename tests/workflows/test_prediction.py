import pickle

import cytoserve
from cytoserve.workflows import prediction
from tests.support.commands import run_cli


def test_pickled_predictor_produces_same_result(cll):
    predictor = cytoserve.load("cll")
    restored_predictor = pickle.loads(pickle.dumps(prediction._PicklablePredictor(predictor))).get_predictor()
    path = cll.with_name("S001.fcs")
    assert restored_predictor.predict(path).to_dict() == predictor.predict(path).to_dict()


def test_worker_processes_produce_same_output_as_threads(cll, tmp_path, monkeypatch):
    truncated_path = tmp_path / "truncated.fcs"
    truncated_path.write_bytes(b"FCS3.1")
    paths = [*sorted(cll.parent.glob("*.fcs"))[:4], truncated_path]
    expected = run_cli("predict", "cll", *paths, "--json")
    monkeypatch.setattr(prediction, "MIN_FILES_FOR_PROCESSES", 5)
    monkeypatch.setattr(prediction, "CASES_PER_BATCH", 2)
    monkeypatch.setattr(prediction, "get_thread_count", lambda: 2)
    assert run_cli("predict", "cll", *paths, "--json", "--cells", tmp_path / "scores") == expected
    assert len(list((tmp_path / "scores").iterdir())) == 4
