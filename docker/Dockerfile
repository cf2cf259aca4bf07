# From the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t fedsap:cpu .
#   docker build -f docker/Dockerfile --target cuda -t fedsap:cuda .

FROM python:3.11-slim-bookworm AS base
RUN apt-get update \
    && apt-get install -y --no-install-recommends nginx \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 49999 --create-home fedsap \
    && install -d -o fedsap /machine /demo/server /demo/a /demo/b
# USER and HOME are set so that the image also runs under a host's own user id.
ENV PIP_NO_CACHE_DIR=1 USER=fedsap HOME=/tmp HF_HOME=/machine/work/huggingface
COPY . /opt/fedsap
WORKDIR /machine
CMD ["sh", "/machine/start.sh"]

FROM base AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --index-url "$TORCH_INDEX" "torch<2.15" "torchvision<0.30" \
    && pip install "/opt/fedsap[dp,hf]"
USER 49999

# PyPI's torch carries its own CUDA libraries. The host supplies the driver.
FROM base AS cuda
RUN pip install "/opt/fedsap[dp,hf]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 49999
