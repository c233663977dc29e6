# The runtime image: a Python 3.11+ base, the Jupyter Kernel Gateway and Pinfold's kernel.
# Pinfold builds it on first use. Wheels are resolved on the host, so the build needs no network.
ARG BASE=python:3.13-slim
FROM ${BASE}
USER 0

COPY gateway /opt/pinfold/gateway
COPY kernel /opt/pinfold/kernel
# The root is read-only at run time, and official Python images come without bytecode.
RUN python3 -I -c "import compileall, os, py_compile; \
[compileall.compile_dir(folder, quiet=2, workers=0, force=True, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH) \
for folder in ('/opt/pinfold', os.path.dirname(os.__file__))]"
# Where code that was written for E2B looks for its files.
RUN python3 -I -c "import os; os.makedirs('/home', exist_ok=True); \
os.path.lexists('/home/user') or os.symlink('/workspace', '/home/user')"

ENV PYTHONPATH=/opt/pinfold/kernel:/opt/pinfold/gateway \
    PYTHONTZPATH=/usr/share/zoneinfo:/opt/pinfold/gateway/tzdata/zoneinfo
USER 65534:65534
ENTRYPOINT ["python3", "-P", "-m", "pinfold_relay"]
CMD []
