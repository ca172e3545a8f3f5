"""Archives a small model of each kind with a case and its result: `python -m tests.stored.generate`.

It adds the archives that the current format lacks, and never replaces one.
"""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from cytoserve.data import simulation
from cytoserve.registry.client import Registry
from cytoserve.registry.schema import FORMAT_VERSION
from cytoserve.registry.serialization import load_predictor
from tests.support import cohorts, longitudinal
from tests.support.commands import run_cli
from tests.support.environment import use_temporary_registry
from tests.support.h5ad_files import save_h5ad, simulate_counts

ARCHIVE_ROOT = Path(__file__).parent
CURRENT_FORMAT_DIRECTORY = ARCHIVE_ROOT / f"format-{FORMAT_VERSION}"
CASE_FILE = "case.json"
RESULT_FILE = "answer.json"
ARCHIVED_SCORE_COUNT = 50


@dataclass(frozen=True)
class ArchiveInputs:
    """A training cohort, and the case to archive with its model.

    Attributes:
        cohort_path: The manifest or the h5ad file.
        case_files: The case's file names in the cohort's directory, by `TUBE@VISIT` label.
        covariates: The case's covariates.
    """

    cohort_path: Path
    case_files: dict[str, str]
    covariates: dict[str, object] = field(default_factory=dict)


def write_spillover_inputs(directory):
    manifest_path = simulation.write_cohort(directory, subject_count=12, cell_count=3000)
    (directory / "new.fcs").write_bytes(simulation.simulate_specimen(np.random.default_rng(1), 400, 0.2).to_fcs())
    return ArchiveInputs(manifest_path, {"": "new.fcs"})


def write_two_tube_inputs(directory):
    case_files = {tube: f"Zebedee1_{tube}.fcs" for tube in "AB"}
    return ArchiveInputs(cohorts.write_two_tube_cohort(directory), case_files, {"age": 61, "sex": "f"})


def write_visit_inputs(directory):
    manifest_path = longitudinal.write_longitudinal_cohort(directory, subject_count=12, cell_count=200)
    case_files = {f"@{visit}": f"s1_{visit_index}.fcs" for visit_index, visit in enumerate(longitudinal.VISITS)}
    return ArchiveInputs(manifest_path, case_files)


def write_three_class_inputs(directory):
    manifest_path = cohorts.write_typed_cohort(directory, [0, 2, -2], subject_count=12, feature_count=5)
    return ArchiveInputs(manifest_path, {"": "s1.parquet"})


def write_gene_inputs(directory):
    counts = simulate_counts()
    save_h5ad(counts[counts.obs.donor == "D1"].copy(), directory / "new.h5ad")
    return ArchiveInputs(save_h5ad(counts, directory / "cohort.h5ad"), {"": "new.h5ad"})


ARCHIVED_VARIANTS = {
    "csnn-reg": (write_two_tube_inputs, "train --model csnn-reg --covariates age,sex --set restarts=1 --set steps=60"),
    "csnn-mrd": (write_spillover_inputs, "train --model csnn-mrd --set steps=300 --set hidden=16,16"),
    "cytogpnet": (
        write_visit_inputs,
        "train --model cytogpnet --set steps=50 --set pretraining_steps=50 --set mask_steps=10",
    ),
    "terraflow": (write_spillover_inputs, "train --model terraflow --transform logicle"),
    "terraflow-boolean": (
        write_visit_inputs,
        "compare --models terraflow-boolean,auto --set trees=10 --set inner_folds=2",
    ),
    "mil-ha": (write_gene_inputs, "train --model mil-ha --genes 10 --set steps=20 --set permutations_per_type=0"),
    "auto": (write_three_class_inputs, "train --model auto --set trees=10 --set inner_folds=2"),
}
"""By variant name: the function that writes its inputs, and the command that trains it."""


def predict_archived_case(directory, device):
    """Return the JSON result, with each sample's first cell scores, of the archive unpacked in `directory`."""
    case = json.loads((directory / CASE_FILE).read_text())
    sources = {label: directory / file_name for label, file_name in case["files"].items()}
    result = load_predictor(directory / "model", device, None, None).predict(sources, covariates=case["covariates"])
    cell_scores = [sample.cell_scores[:ARCHIVED_SCORE_COUNT].tolist() for sample in result.samples]
    return result.to_dict() | {"cell_scores": cell_scores}


def create_archive(variant_name, archive_path, work_directory):
    """Train `variant_name` in `work_directory`, and write its model, case and result to the zip file `archive_path`."""
    cohort_directory = work_directory / "cohort"
    content_directory = work_directory / "content"
    cohort_directory.mkdir(parents=True)
    write_inputs, command = ARCHIVED_VARIANTS[variant_name]
    inputs = write_inputs(cohort_directory)
    command_result = run_cli(*command.split(), inputs.cohort_path, "--name", variant_name, "--folds", 2, "--jobs", 1)
    assert command_result.status == 0, command_result.stderr

    registry = Registry()
    # A comparison registers two versions.
    versions = (registry.resolve_version(f"{variant_name}/{number}") for number in (1, 2))
    version = next(version for version in versions if registry.fetch_model(version).card.variant == variant_name)
    with registry.open_model_directory(version) as model_directory:
        shutil.copytree(model_directory, content_directory / "model")
    for file_name in inputs.case_files.values():
        shutil.copy(cohort_directory / file_name, content_directory)
    case = {"files": inputs.case_files, "covariates": inputs.covariates}
    (content_directory / CASE_FILE).write_text(json.dumps(case))
    (content_directory / RESULT_FILE).write_text(json.dumps(predict_archived_case(content_directory, "cpu"), indent=1))
    shutil.make_archive(archive_path.with_suffix(""), "zip", content_directory)


def create_missing_archives():
    with use_temporary_registry() as temporary_directory:
        for variant_name in ARCHIVED_VARIANTS:
            archive_path = CURRENT_FORMAT_DIRECTORY / f"{variant_name}.zip"
            if not archive_path.exists():
                create_archive(variant_name, archive_path, temporary_directory / variant_name)


if __name__ == "__main__":
    create_missing_archives()
