import numpy as np

import cytoserve
from cytoserve.data.manifest.reading import ManifestOptions, read_manifest
from cytoserve.data.simulation import write_cohort
from cytoserve.evaluation.validation.cases import evaluate_manifest
from tests.support import cohorts
from tests.support.commands import run_cli


def test_promotion_is_evaluated_on_locked_cases_recorded_and_reversible(binary_manifest_path, tmp_path):
    for markers in ("CD19,CD34", "CD45"):
        options = ["--model", "means-lr", "--markers", markers, "--name", "staged", "--folds", 3, "--jobs", 1]
        assert run_cli("train", binary_manifest_path, *options).status == 0
    locked_path = cohorts.write_binary_cohort(tmp_path, subject_count=40, cell_count=300, seed=1)

    rejection = run_cli("promote", "staged/2", "--manifest", locked_path)
    assert (rejection.status, cytoserve.load("staged").identity.version) == (2, 1)
    assert "(worse_model)" in rejection.stderr
    assert "version 2  champion (1)" in rejection.stdout
    assert "--manifest" in run_cli("promote", "staged/2", "--dry-run").stderr

    assert run_cli("promote", "staged/2", "--manifest", locked_path, "--force", "--by", "night shift").status == 0
    assert cytoserve.load("staged").identity.version == 2
    assert "already" in run_cli("promote", "staged/2").stdout
    assert "against 1.000, on 40 locked cases" in run_cli("history", "staged").stdout

    assert run_cli("rollback", "staged", "--alias", "Champion").status == 0
    assert cytoserve.load("staged").identity.version == 1
    assert "(no_rollback)" in run_cli("rollback", "staged").stderr
    promotion, rollback = run_cli("history", "staged", "--json").records[0]["promotions"]
    assert (promotion["by"], promotion["version"], promotion["replaced"]) == ("night shift", 2, 1)
    assert promotion["evidence"]["auc_difference_high"] < 0
    assert rollback["rollback"] is True

    for version in (2, 1, 2, 1):
        assert run_cli("promote", f"staged/{version}", "--alias", "trial").status == 0
    outputs = [run_cli("rollback", "staged", "--alias", "trial").stdout for _ in range(4)]
    assert [output.partition(" ")[0] for output in outputs] == ["staged/2", "staged/1", "staged/2", ""]


def test_comparison_of_burden_models_includes_burden_error(cll, tmp_path):
    locked_path = write_cohort(tmp_path, subject_count=6, cell_count=2000, seed=77)
    output = run_cli("promote", "cll/1", "--alias", "trial", "--manifest", locked_path, "--dry-run").stdout
    cases = evaluate_manifest(cytoserve.load("cll"), read_manifest(locked_path, ManifestOptions()))
    expected_error = np.mean([abs(case.burden.fraction - case.true_burden) for case in cases])
    assert ["burden_error", f"{expected_error:.5f}"] in [line.split()[:2] for line in output.splitlines()]
