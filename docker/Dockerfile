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

# PyTorch carries its own CUDA libraries, and the host supplies the driver. For a driver before 580
# or a card before Turing, add: --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cu126
FROM base AS cuda
ARG TORCH_INDEX=https://pypi.org/simple
RUN pip install --index-url "$TORCH_INDEX" "torch<2.15" "torchvision<0.30" \
    && pip install "/opt/fedsap[dp,hf]"
# The image has no compiler, which some of PyTorch's newer operators would call.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility TORCH_DISABLE_NATIVE_JIT=1
USER 49999
