apiVersion: batch/v1
kind: Job
metadata:
  name: training
spec:
  backoffLimit: 0
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      labels: {app.kubernetes.io/name: training}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1034
        runAsGroup: 1034
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: training
          # This image includes torch. It does not require a GPU.
          image: cytoserve-cuda
          args: [python, -m, cytoserve, train, /cohort/manifest.csv, --model, csnn-class, --name, mine]
          env:
            - {name: MLFLOW_TRACKING_URI, value: "http://mlflow:5000"}
            - {name: MLFLOW_ENABLE_PROXY_MULTIPART_UPLOAD, value: "false"}
            - {name: MLFLOW_ENABLE_PROXY_MULTIPART_DOWNLOAD, value: "false"}
            - {name: PYTHONPATH, value: /home/bentoml/bento/src}
            - {name: HOME, value: /tmp}
            - {name: CYTOSERVE_HOME, value: /tmp/cytoserve}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cohort, mountPath: /cohort, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: cohort
          persistentVolumeClaim: {claimName: cohort, readOnly: true}
        - name: tmp
          # Holds the memory-mapped copies of tables and large matrices.
          emptyDir: {sizeLimit: 50Gi}
