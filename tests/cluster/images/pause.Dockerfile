# Stands in for Kubernetes' `pause`, which holds a pod's namespaces open.
ARG BASE
FROM ${BASE}
LABEL pinfold.cluster-test=true
ENTRYPOINT ["sleep", "infinity"]
