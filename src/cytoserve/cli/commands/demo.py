"""`cytoserve demo`."""

import sys
from pathlib import Path

from cytoserve.cli.commands.train import print_training_result
from cytoserve.cli.output import ConsoleReporter, print_message, print_result, print_table
from cytoserve.files import write_file

NEW_CELL_COUNT = 200_000
NEW_BURDEN = 0.04
NEXT_STEPS = """
To use your own files, list them in a table such as {manifest}, then:
  {program} train manifest.csv --model csnn-class --name mine
  {program} predict mine new.fcs
  {program} report mine new.fcs
  {program} serve
  curl --data-binary @new.fcs 'http://127.0.0.1:3000/v1/predict?model=mine'
The service has a review page at http://127.0.0.1:3000/, and `{program} ui` shows the runs and their plots."""


def demo() -> None:
    """Simulate a leukaemia cohort, train on it, serve the model and send it a new patient's file."""
    import numpy as np
    import pyarrow as pa

    from cytoserve.data.simulation import simulate_specimen, write_cohort
    from cytoserve.registry.location import get_home_directory
    from cytoserve.serving.http.responses import ARROW_STREAM
    from cytoserve.serving.launcher import LOOPBACK, build_service_command, find_free_port, run_server
    from cytoserve.workflows.training import train

    directory = get_home_directory() / "demo"
    print_message(
        f"1. Simulating blood from healthy donors and patients with chronic lymphocytic leukaemia (CLL), in {directory}"
    )
    manifest = write_cohort(directory)

    print_message("\n2. Training on each sample's diagnosis and burden. No cell is labelled.")
    training_result = train(manifest, "csnn-reg", "cll-demo", folds=3, reporter=ConsoleReporter())
    print_training_result(training_result)

    print_message("\n3. Starting the service, and posting the FCS file of a patient it has not seen")
    specimen = simulate_specimen(np.random.default_rng(1), NEW_CELL_COUNT, NEW_BURDEN)
    content = specimen.to_fcs()
    query = {
        "model": f"{training_result.name}/{training_result.version}",
        "case": write_file(directory / "new.fcs", content).name,
    }
    port = find_free_port()
    with run_server(*build_service_command(LOOPBACK, port), port) as client:
        result = client.post("/v1/predict", params=query, content=content).raise_for_status().json()
        scores = client.post("/v1/predict", params=query, content=content, headers={"Accept": ARROW_STREAM})
        page = client.post("/v1/report", params=query, content=content).raise_for_status().content
    print_result(result)
    is_predicted = pa.ipc.open_stream(scores.raise_for_status().content).read_all()["score"].to_numpy() > 0.5
    predicted_cells_text = (
        f"{is_predicted.sum():,}, of which {(is_predicted & specimen.is_leukaemic).sum():,} truly are"
    )
    print_message()
    rows = [
        ("", "truth", "prediction"),
        ("diagnosis", "cll", result["prediction"]["label"]),
        ("burden", f"{specimen.is_leukaemic.mean():.2%}", f"{result['burden']['fraction']:.2%}"),
        ("leukaemic cells", f"{specimen.is_leukaemic.sum():,}", predicted_cells_text),
    ]
    print_table(rows, "  ")

    print_message(f"\n4. The case's report, to open in a browser: {write_file(directory / 'new.report.html', page)}")
    program = Path(sys.argv[0])
    is_relative_command = program.name == "cytoserve" and not program.is_absolute()
    print_message(NEXT_STEPS.format(manifest=manifest, program=sys.argv[0] if is_relative_command else "cytoserve"))
