"""The Kubernetes manifests, and a way to run their containers without a container engine.

bubblewrap reproduces a container's user, read-only root, volumes, environment and command.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from functools import cache
from importlib import metadata
from pathlib import Path

import yaml
from packaging.requirements import Requirement

from tests.support.processes import PROJECT_ROOT, find_program, run_program, skip_or_fail_test

KUBERNETES_DIRECTORY = PROJECT_ROOT / "serving" / "kubernetes"
SYSTEM_DIRECTORIES = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", "/sys"]


@cache
def render_manifests(kustomization):
    """Return the documents of `kustomization`, a path under serving/kubernetes, by (kind, name)."""
    output = run_program(find_program("kubectl"), "kustomize", KUBERNETES_DIRECTORY / kustomization)
    return {(document["kind"], document["metadata"]["name"]): document for document in yaml.safe_load_all(output)}


def get_pod_spec(workload):
    """Return the pod spec of a Deployment, StatefulSet or Job document."""
    return workload["spec"]["template"]["spec"]


def build_sandbox_command(uid):
    """Return the bubblewrap arguments for a user namespace with `uid`, or skip the test if there are no namespaces."""
    command = [find_program("bwrap"), "--die-with-parent", "--unshare-user", "--uid", uid, "--gid", uid]
    if subprocess.run([*map(str, command), "--ro-bind", "/", "/", "true"], capture_output=True).returncode:
        skip_or_fail_test("user namespaces")
    return command


class BentoImage:
    """The bento of `bentofile`, built in `directory`, with a virtual environment that has only its requirements.

    Attributes:
        packages: The names of the distributions in the virtual environment.
        environment: The variables that the bento's Dockerfile sets.
    """

    def __init__(self, bentofile, directory):
        build_environment = {**os.environ, "BENTOML_HOME": str(directory)}
        run_program(sys.executable, "-m", "bentoml", "build", "-f", bentofile, cwd=PROJECT_ROOT, env=build_environment)
        (self._bento_directory,) = (path.parent for path in directory.glob("bentos/*/*/bento.yaml"))
        self._venv_directory = directory / "python"
        requirements = (self._bento_directory / "env/python/requirements.txt").read_text()
        self.packages = _link_requirements(requirements, self._venv_directory)

        dockerfile = (self._bento_directory / "env/docker/Dockerfile").read_text()
        variables = re.findall(r"^(?:ARG|ENV) (\w+)=([^$\n]*)$", dockerfile, re.MULTILINE)
        self.environment = dict(variables) | {"PATH": f"{self._venv_directory}/bin:/usr/bin:/bin"}
        self._entrypoint = re.search(r'^ENTRYPOINT \[ "(.*)" \]', dockerfile, re.MULTILINE)[1]
        (self._bento_directory / "env/docker/entrypoint.sh").chmod(0o755)
        uid = self.environment["BENTO_USER_UID"]
        self._passwd_path = directory / "passwd"
        self._passwd_path.write_text(f"bentoml:x:{uid}:{uid}::/home/bentoml:/bin/sh\n")

    def build_command(self, pod, volumes_directory, extra_arguments):
        """Return the command that runs the container of `pod`. Each volume is `volumes_directory / its name`."""
        (container,) = pod["containers"]
        bento_path = self.environment["BENTO_PATH"]
        command = build_sandbox_command(pod["securityContext"]["runAsUser"])
        command += ["--dev", "/dev", "--ro-bind", "/proc", "/proc"]
        for mount in container["volumeMounts"]:
            source = volumes_directory / mount["name"]
            source.mkdir(parents=True, exist_ok=True)
            command += ["--ro-bind" if mount.get("readOnly") else "--bind", source, mount["mountPath"]]
        for path in [*SYSTEM_DIRECTORIES, sys.base_prefix, sys.prefix, self._venv_directory]:
            command += ["--ro-bind-try", path, path]
        command += ["--ro-bind", self._passwd_path, "/etc/passwd"]
        command += ["--ro-bind", self._bento_directory, bento_path, "--chdir", bento_path]
        assert container["securityContext"]["readOnlyRootFilesystem"]
        return [*command, "--remount-ro", "/", self._entrypoint, *container["args"], *extra_arguments]

    def build_environment(self, pod, manifests, secrets):
        """Return the environment of the container of `pod`, from the ConfigMaps in `manifests` and from `secrets`."""
        (container,) = pod["containers"]
        environment = dict(self.environment)
        for source in container.get("envFrom", []):
            if "secretRef" in source:
                environment |= secrets[source["secretRef"]["name"]]
            else:
                environment |= manifests["ConfigMap", source["configMapRef"]["name"]]["data"]
        for variable in container.get("env", []):
            secret = variable.get("valueFrom", {}).get("secretKeyRef")
            environment[variable["name"]] = secrets[secret["name"]][secret["key"]] if secret else variable["value"]
        return environment


def _link_requirements(requirements, venv_directory):
    """Symlink the installed `requirements` and their dependencies into a new environment, and return their names.

    Installing them again would take minutes.
    """
    venv.create(venv_directory, symlinks=True)
    site_packages = Path(sysconfig.get_path("purelib", vars={"base": venv_directory}))
    pending_requirements = [(Requirement(line), "") for line in requirements.splitlines() if line]
    extras_by_package = {}
    while pending_requirements:
        requirement, parent_extra = pending_requirements.pop()
        if requirement.marker and not requirement.marker.evaluate({"extra": parent_extra}):
            continue
        package = metadata.distribution(requirement.name)
        assert requirement.specifier.contains(package.version, prereleases=True), requirement
        if package.name not in extras_by_package:
            extras_by_package[package.name] = set()
            for top_level_name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (site_packages / top_level_name).exists():
                    (site_packages / top_level_name).symlink_to(package.locate_file(top_level_name))
        for extra in {"", *requirement.extras} - extras_by_package[package.name]:
            extras_by_package[package.name].add(extra)
            pending_requirements += [(Requirement(line), extra) for line in package.requires or []]
    for script_name in ("bentoml", "mlflow"):
        script = Path(shutil.copy(Path(sysconfig.get_path("scripts"), script_name), venv_directory / "bin"))
        script.write_text(f"#!{venv_directory}/bin/python\n" + script.read_text().partition("\n")[2])
    return set(extras_by_package)
