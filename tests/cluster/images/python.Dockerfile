# Stands in for the Python image. Its pip installs from a folder, so the build needs no network.
ARG BASE
FROM ${BASE}
LABEL pinfold.cluster-test=true
COPY cacert.pem /etc/ssl/certs/ca-certificates.crt
COPY *.whl /wheels/
RUN ln -s /wheels/pip-*.whl /pip.zip
ENV PYTHONPATH=/pip.zip PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels
