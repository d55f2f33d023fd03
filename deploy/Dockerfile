# From the repository's root: docker build --file deploy/Dockerfile --tag inference-fabric:0.1.0 .
FROM python:3.12-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY fabric fabric
RUN python -m venv /opt/fabric \
    && /opt/fabric/bin/pip install --no-cache-dir --constraint constraints.txt ".[otel]"

FROM python:3.12-slim
COPY --from=build /opt/fabric /opt/fabric
# Mount a volume on the folder of files. A new named volume takes its owner from here.
RUN install -d -m 700 -o 10001 -g 10001 /var/lib/fabric
ENV PATH=/opt/fabric/bin:$PATH FABRIC_FILES=/var/lib/fabric/files
# A number, so that Kubernetes can check runAsNonRoot.
USER 10001:10001
EXPOSE 8080 9100
ENTRYPOINT ["fabric"]
CMD ["--help"]
