"""The one-node cluster that `node/boot` starts, with `deploy/kubernetes` applied to it."""

import json
import subprocess

from . import API_KEY, ROOT, STORE_KEY_ID, STORE_SECRET, TOOLS, compose, images
from .client import Endpoint
from .shell import CommandError, run, wait_until

IN_NODE = ["docker", "exec", "--interactive", compose.container("node")]


def kubectl(*arguments, input=""):
    return run(*IN_NODE, "/tools/bin/kubectl", "--warnings-as-errors", *arguments, input=input)


def get(*arguments):
    return json.loads(kubectl("get", "--output=json", *arguments))


def render(folder):
    return run(TOOLS / "bin/kubectl", "kustomize", ROOT / folder)


def boot():
    compose.compose("up", "--detach", "node")
    wait_until("the node is ready", _node_is_ready, timeout=120, period=1)
    save = ["docker", "save", images.name("sandboxd"), images.name("pause")]
    with subprocess.Popen(save, stdout=subprocess.PIPE) as saved:
        run(*IN_NODE, "ctr", "--namespace=k8s.io", "images", "import", "-", stdin=saved.stdout)


def deploy(store):
    """Follows the steps in the docs, and returns the Service."""
    keys = {"api-key": API_KEY, "store-key-id": STORE_KEY_ID, "store-secret": STORE_SECRET}
    manifests = render("tests/cluster/overlay").replace("STORE_ENDPOINT", store)
    kubectl("apply", "--filename=-", input=manifests)
    literals = [f"--from-literal={name}={value}" for name, value in keys.items()]
    kubectl("create", "secret", "generic", "sandboxd-keys", *literals)
    settle()
    service = Endpoint(f"http://{compose.address('node', 'store')}:30000")
    wait_until("the Service answers", service.is_ready)
    return service


def pods():
    """The name of each pod, by the URL that it advertises."""
    found = get("pods")["items"]
    return {f"http://{pod['status'].get('podIP')}:49900": pod["metadata"]["name"] for pod in found}


def settle():
    """Waits until three pods are ready, and no other is starting or draining."""

    def settled():
        kubectl("rollout", "status", "deployment/sandboxd", "--timeout=90s")
        ready = get("deployment/sandboxd")["status"].get("readyReplicas")
        return ready == len(get("pods")["items"]) == 3

    wait_until("there are three pods, all ready", settled, timeout=120, period=1)


def describe():
    """For the report of a failed test."""
    script = "/tools/bin/kubectl get pods,events; tail -n 40 /var/log/pods/*/*/*.log"
    try:
        return run(*IN_NODE, "sh", "-c", script, input="")
    except CommandError as error:
        return str(error)


def _node_is_ready():
    try:
        return bool(kubectl("wait", "--for=condition=Ready", "node/node"))
    except CommandError:
        return False
