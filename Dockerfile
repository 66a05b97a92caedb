# docs/docker.md describes the three targets: build, test and serve.
ARG BASE=python:3.11-slim-bookworm
ARG TRITON_BASE=nvcr.io/nvidia/tritonserver:26.07-py3

FROM ${BASE} AS python
RUN useradd --create-home --uid 10001 trtq \
    && install --directory --owner trtq /work \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

# Plans and builds, with no GPU.
FROM python AS build
ARG EXTRAS=plugins
ARG PIP_OPTIONS=
COPY pyproject.toml README.md /src/
COPY trtq /src/trtq
COPY plugins /src/plugins
RUN pip install ${PIP_OPTIONS} "/src[${EXTRAS}]" && rm -r /src
# Anyone may write there, so that `--user` can be the owner of a mounted folder.
ENV TRTQ_CACHE=/tmp/trtq HF_HOME=/tmp/huggingface
USER trtq
WORKDIR /work
ENTRYPOINT ["trtq"]

FROM python AS test
ARG PIP_OPTIONS=
COPY --chown=trtq . /work
WORKDIR /work
RUN pip install ${PIP_OPTIONS} --constraint constraints.txt --editable ".[dev,serve]"
USER trtq
CMD ["pytest", "--quiet", "--numprocesses", "auto", "--maxprocesses", "8", "--dist", "loadgroup"]

# Serves the bundle that is mounted at /model.
FROM ${TRITON_BASE} AS serve
ARG EXTRAS=tensorrt
ARG PIP_OPTIONS=
COPY pyproject.toml README.md /src/
COPY trtq /src/trtq
COPY plugins /src/plugins
RUN useradd --create-home --uid 10001 trtq \
    && PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir ${PIP_OPTIONS} \
        "/src[${EXTRAS}]" "numpy<2" \
    && rm -r /src
USER trtq
EXPOSE 8000 8001 8002
# All of the container's addresses: `docker run --publish` decides who can reach them.
ENTRYPOINT ["trtq", "serve", "/model", "--host", "0.0.0.0"]
