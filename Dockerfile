FROM python:3.13-slim AS build
COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN python -m venv /opt/backtrail && /opt/backtrail/bin/pip install --no-cache-dir "/source[grpc,clickhouse]"

FROM python:3.13-slim
COPY --from=build /opt/backtrail /opt/backtrail
# A new named volume takes the owner and mode of the folder that it is mounted on.
RUN useradd --uid 10001 --no-create-home backtrail && install -d -o backtrail -m 700 /data /keys
USER 10001
ENV PATH=/opt/backtrail/bin:$PATH BACKTRAIL_DIR=/data BACKTRAIL_KEYS=/keys
# For a backtrail.toml, if one is mounted.
WORKDIR /etc/backtrail
VOLUME ["/data", "/keys"]
EXPOSE 4317 4318
HEALTHCHECK --interval=30s --timeout=10s \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:4318/healthz')"]
ENTRYPOINT ["backtrail"]
CMD ["serve", "--host", "0.0.0.0"]
