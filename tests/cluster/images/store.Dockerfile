# Stands in for SeaweedFS's image.
ARG BASE
FROM ${BASE}
LABEL pinfold.cluster-test=true
COPY weed /usr/bin/
