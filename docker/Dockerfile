# From the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t paley:cpu .
#   docker build -f docker/Dockerfile --target cuda -t paley:cuda .

FROM debian:bookworm-slim AS base
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3 \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/paley/bin:$PATH

FROM base AS tools
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv && python3 -m venv /opt/paley
ENV PIP_NO_CACHE_DIR=1
WORKDIR /src
COPY constraints.txt ./

# PyTorch has a layer of its own, so that a change to the source does not fetch it again.
FROM tools AS build-cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install -c constraints.txt --no-deps --index-url "$TORCH_INDEX" torch
COPY . ./
ARG EXTRAS=
RUN pip install -c constraints.txt ".${EXTRAS:+[$EXTRAS]}" && pip uninstall -y triton

# PyTorch's default build brings the CUDA libraries, so the host supplies only the driver.
FROM tools AS build-cuda
RUN pip install -c constraints.txt torch
COPY . ./
ARG EXTRAS=
RUN pip install -c constraints.txt ".${EXTRAS:+[$EXTRAS]}"
# The release that the kernels are tested on. PyTorch pins an older one for torch.compile, which Paley does not use.
RUN pip install --no-deps triton==3.9.0

FROM base AS runtime
RUN useradd --create-home --uid 1000 paley && install -d -o paley -g paley /cache/models /cache/kernels
ENV PALEY_HOST=0.0.0.0 \
    HF_HOME=/cache/models \
    PALEY_CACHE_DIR=/cache/kernels/cpu \
    TRITON_CACHE_DIR=/cache/kernels/triton
COPY docker/healthcheck.py /opt/healthcheck.py
WORKDIR /home/paley
VOLUME ["/cache/models", "/cache/kernels"]
EXPOSE 8000
HEALTHCHECK --interval=30s --timeout=10s --start-period=30m CMD ["python", "/opt/healthcheck.py"]
# No shell stands in between, so SIGTERM reaches the server.
ENTRYPOINT ["paley", "serve"]
CMD ["HuggingFaceTB/SmolLM2-135M-Instruct"]

FROM runtime AS cuda
# Triton compiles its launchers at run time.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/*
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=build-cuda /opt/paley /opt/paley
USER 1000:1000

FROM runtime AS cpu
COPY --from=build-cpu /opt/paley /opt/paley
USER 1000:1000
