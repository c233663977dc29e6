# Stands in for the Rust image. Its `cargo` hands over programs that are already built.
ARG BASE
FROM ${BASE}
LABEL pinfold.cluster-test=true
COPY pinfold sandboxd /prebuilt/
RUN printf '#!/bin/sh\nmkdir target && cp -r /prebuilt target/release\n' >/usr/local/bin/cargo \
    && chmod +x /usr/local/bin/cargo
