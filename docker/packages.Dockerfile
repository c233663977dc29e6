# The runtime image plus one set of packages. They are compiled, and none of their code runs.
ARG BASE
FROM ${BASE}
USER 0
COPY packages /opt/pinfold/packages
RUN python3 -I -m compileall -qq -j 0 --invalidation-mode unchecked-hash /opt/pinfold/packages || true
USER 65534:65534
