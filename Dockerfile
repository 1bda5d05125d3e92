# torch's wheels bring the CUDA libraries, so the host needs only its NVIDIA driver.
# The image holds no weights and no tokens: mount a Hugging Face cache at /cache, or pass --weights.
FROM python:3.11-slim-bookworm

# Triton compiles its launchers with gcc the first time that a kernel runs.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# The default torch is a CUDA 13 build. For another, give the --index-url that
# https://pytorch.org/get-started/locally/ shows for it: --build-arg TORCH_INDEX=URL
ARG TORCH_INDEX=""
COPY constraints.txt /src/
RUN pip install --no-cache-dir --constraint /src/constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} \
    torch torchvision

COPY pyproject.toml README.md /src/
COPY src /src/src
COPY pipeline /src/pipeline
COPY stages /src/stages
COPY workflows /src/workflows
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[gpu,tables,transformers]" \
    && useradd --no-create-home --uid 1000 pathologist \
    && install --directory --mode=1777 /cache /data

# Under --user, HOME would be /, where Triton and the CUDA driver cannot keep their compiled kernels.
ENV HOME=/tmp HF_HOME=/cache NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /data
ENTRYPOINT ["wsi-pipeline"]
CMD ["--help"]
