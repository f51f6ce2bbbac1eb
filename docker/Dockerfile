FROM python:3.11-slim

# PyTorch's build: cpu, or a CUDA build such as cu130.
ARG TORCH_BUILD=cpu
ARG TORCH_VERSION=2.13.0

ENV MLFLOW_DISABLE_TELEMETRY=true \
    PIP_NO_CACHE_DIR=1 \
    PYTHONUNBUFFERED=1

RUN pip install --no-cache-dir --index-url "https://download.pytorch.org/whl/${TORCH_BUILD}" \
    "torch==${TORCH_VERSION}"

COPY . /opt/calibmon
RUN pip install --no-cache-dir --requirement /opt/calibmon/docker/requirements.txt /opt/calibmon \
    && useradd --create-home --uid 10001 calibmon \
    && install --directory --owner calibmon /artifacts

USER 10001
WORKDIR /home/calibmon
CMD ["calibmon", "--help"]
