"""`python -m benchmarks.dependability [SECONDS]` runs every trial, with an overload of SECONDS. It requires Linux."""

import argparse
import subprocess
import sys

from benchmarks.measuring import print_header, print_machine, print_row
from cytoserve.data.simulation import write_cohort
from tests.support.environment import use_temporary_registry
from tests.support.serving import fault_trials
from tests.support.serving.service_stack import ServiceStack


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", nargs="?", type=float, default=30)
    overload_seconds = parser.parse_args().seconds
    print_machine()
    with use_temporary_registry() as directory:
        manifest = write_cohort(directory / "cohort", subject_count=12, cell_count=3000)
        arguments = ["train", str(manifest), "--model", "csnn-reg", "--name", "source", "--folds", "2"]
        subprocess.run([sys.executable, "-m", "cytoserve", *arguments], check=True, capture_output=True)
        with ServiceStack("source", directory, max_cell_count=1_000_000).run_servers() as stack:
            print_header("Trial", "Outcome")
            print_row("Twice capacity", fault_trials.run_overload_trial(stack, overload_seconds))
            print_row("Alias changes under load", fault_trials.run_alias_change_trial(stack, change_count=100))
            print_row("Disconnecting and slow clients", fault_trials.run_faulty_client_trial(stack, client_count=100))
            print_row("Full disk", fault_trials.run_full_disk_trial(stack))
            print_row("Registry killed", fault_trials.run_registry_kill_trial(stack))
            print_row("Worker killed, registry still down", fault_trials.run_worker_kill_trial(stack))
            print_row("SIGTERM", fault_trials.run_sigterm_trial(stack, request_count=32))
            print_row("Restart, registry still down", fault_trials.run_restart_trial(stack))


main()
