# sandboxd, with the Wasm guest prepared. From the root of a clone:
#
#     docker build --file deploy/Dockerfile --tag sandboxd .

# The programs link to glibc, so the second image's must be no older than the first's.
ARG RUST_IMAGE=rust:1.95-bookworm
ARG PYTHON_IMAGE=python:3.13-slim-bookworm

FROM ${RUST_IMAGE} AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package pinfold --bin pinfold --bin sandboxd

FROM ${PYTHON_IMAGE}
COPY --from=build /source/target/release/pinfold /source/target/release/sandboxd /usr/local/bin/

# The cache holds native code. Root fills it now, and the daemon can only read it.
ENV PINFOLD_CACHE_DIR=/var/cache/pinfold
RUN PIP_NO_CACHE_DIR=1 pinfold setup --backend wasm \
    && rm -r "$PINFOLD_CACHE_DIR"/componentize-py-* \
    && chmod -R a+rX "$PINFOLD_CACHE_DIR"

# By number, so that Kubernetes can tell that it is not root.
USER 65532:65532
EXPOSE 49900
ENTRYPOINT ["sandboxd", "--listen", "0.0.0.0:49900"]
CMD []
