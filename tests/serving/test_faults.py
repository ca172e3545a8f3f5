"""Short runs of benchmarks/dependability, whose trials contain the assertions.

The tests use one pair of servers, and the fixtures restart any that an earlier test stopped, so any order works. The
tests that stop a server come last, so that the default order needs no restart.
"""

import sys

import pytest

from tests.support.serving import fault_trials
from tests.support.serving.service_stack import ServiceStack

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sets another process's rlimit, which requires Linux")


@pytest.fixture(scope="module")
def shared_stack(cll, tmp_path_factory):
    with ServiceStack("cll", tmp_path_factory.mktemp("stack"), max_cell_count=200_000).run_servers() as stack:
        yield stack


@pytest.fixture
def stack(shared_stack):
    """The stack with a running, idle service. The registry may be down."""
    shared_stack.service.ensure_running()
    shared_stack.wait_until_idle()
    return shared_stack


@pytest.fixture
def stack_with_registry(stack):
    stack.ensure_registry_running()
    return stack


def test_overload_returns_only_correct_results_or_429(stack_with_registry):
    fault_trials.run_overload_trial(stack_with_registry, duration_seconds=3)


def test_alias_changes_under_load_fail_no_request(stack_with_registry):
    fault_trials.run_alias_change_trial(stack_with_registry, change_count=6)


def test_disconnecting_and_slow_clients_do_not_affect_others(stack):
    fault_trials.run_faulty_client_trial(stack, client_count=20)


def test_full_disk_fails_requests_until_space_is_available(stack):
    fault_trials.run_full_disk_trial(stack)


def test_service_survives_registry_outage_and_worker_kill(stack_with_registry):
    fault_trials.run_registry_kill_trial(stack_with_registry)
    fault_trials.run_worker_kill_trial(stack_with_registry)


def test_sigterm_completes_all_accepted_requests(stack):
    fault_trials.run_sigterm_trial(stack, request_count=8)
