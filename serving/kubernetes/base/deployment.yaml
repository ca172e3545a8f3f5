apiVersion: apps/v1
kind: Deployment
metadata:
  name: cytoserve
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: cytoserve}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: cytoserve}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1034
        runAsGroup: 1034
        fsGroup: 1034
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      # The preStop sleep, plus the timeouts for model loading, upload, prediction and response.
      terminationGracePeriodSeconds: 380
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: cytoserve}
      containers:
        - name: cytoserve
          image: cytoserve
          args: [serve, --host, 0.0.0.0, --port, "3000"]
          envFrom:
            - configMapRef: {name: cytoserve}
          ports:
            - {name: http, containerPort: 3000}
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            failureThreshold: 90
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          # In a container BentoML does not restart a failed worker, so this probe restarts the container.
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            terminationGracePeriodSeconds: 30
          lifecycle:
            # Requests continue to arrive until every node has removed the pod's endpoint.
            preStop:
              sleep: {seconds: 10}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: keys, mountPath: /secrets, readOnly: true}
            - {name: audit, mountPath: /audit}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: keys
          secret: {secretName: cytoserve-keys}
        - name: audit
          persistentVolumeClaim: {claimName: cytoserve-audit}
        - name: cache
          persistentVolumeClaim: {claimName: cytoserve-cache}
        - name: tmp
          emptyDir: {sizeLimit: 2Gi}
