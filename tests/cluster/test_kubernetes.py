"""The manifests, on a real control plane and kubelet."""

import json

import pytest
from harness import compose, kubernetes
from harness.kubernetes import get, kubectl
from harness.load import load
from harness.shell import CommandError, wait_until


@pytest.fixture(scope="module")
def deployed(store):
    try:
        kubernetes.boot()
        yield kubernetes.deploy(store)
    finally:
        print(compose.compose("logs", "node"), kubernetes.describe())
        compose.remove("node")


@pytest.fixture
def service(deployed):
    kubernetes.settle()
    yield deployed
    print(kubernetes.describe())


def test_the_base_is_accepted_without_a_warning(service):
    options = ["--dry-run=server", "--validate=strict", "--output=json", "--filename=-"]
    accepted = json.loads(kubectl("apply", *options, input=kubernetes.render("deploy/kubernetes")))
    assert {item["kind"] for item in accepted["items"]} == {
        "ConfigMap",
        "Deployment",
        "HorizontalPodAutoscaler",
        "Namespace",
        "NetworkPolicy",
        "PodDisruptionBudget",
        "Service",
    }


def test_the_namespace_admits_only_restricted_pods(service):
    with pytest.raises(CommandError, match='violates PodSecurity "restricted'):
        kubectl("run", "unrestricted", "--image=sandboxd", "--dry-run=server")


def test_the_network_policy_selects_the_pods(service):
    labels = get("networkpolicy/sandboxd")["spec"]["podSelector"]["matchLabels"]
    selector = ",".join(f"{name}={value}" for name, value in labels.items())
    assert len(get("pods", f"--selector={selector}")["items"]) == 3


def test_the_service_reaches_every_pod_and_wants_the_key(service):
    owners = set()

    def all_reached():
        owners.add(service.owner(service.create()))
        return owners == kubernetes.pods().keys()

    wait_until("every pod has a sandbox", all_reached)
    assert service.request("GET", "/v2/sandboxes", {"X-API-KEY": "e2b_00"}).status_code == 401


def test_a_rollout_under_load_loses_nothing(service, report):
    before = set(kubernetes.pods().values())
    with load(service) as advance:
        kubectl("rollout", "restart", "deployment/sandboxd")
        kubernetes.settle()
        rounds = advance()
    assert before.isdisjoint(kubernetes.pods().values())
    report(f"rollout of pods: {rounds} rounds, none failed or lost")


def test_pods_are_evicted_one_at_a_time_and_hand_over(service):
    sandbox = service.create("x = 42")
    pods = kubernetes.pods()
    owner = pods.pop(service.owner(sandbox))
    kubectl("wait", "poddisruptionbudget/sandboxd", "--for=jsonpath={.status.disruptionsAllowed}=1")

    # Without a node to go to, no successor can make room in the budget.
    kubectl("cordon", "node")
    try:
        evict(owner)
        with pytest.raises(CommandError, match="disruption budget"):
            evict(pods.popitem()[1])
    finally:
        kubectl("uncordon", "node")
    kubectl("wait", f"pod/{owner}", "--for=delete", "--timeout=60s")
    assert service.evaluate(sandbox, "x") == "42"


def evict(pod):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    path = f"/api/v1/namespaces/pinfold/pods/{pod}/eviction"
    kubectl("create", "--raw", path, "--filename=-", input=json.dumps(eviction))
