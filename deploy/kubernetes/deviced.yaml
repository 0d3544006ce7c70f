# See "Kubernetes" in docs/clusters.md, which makes the two Secrets.
apiVersion: v1
kind: Service
metadata:
  name: deviced
spec:
  clusterIP: None # A client needs one pod, by name: deviced-0.deviced:7411.
  selector:
    app.kubernetes.io/name: deviced
  ports:
    - { name: grpc, port: 7411 }
    - { name: metrics, port: 9411 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: deviced
spec:
  serviceName: deviced
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: deviced
  template:
    metadata:
      labels:
        app.kubernetes.io/name: deviced
    spec:
      # Or the Service's own variables, such as DEVICED_PORT, would stand among the settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        # The server refuses state that its group can write to.
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: deviced
          image: deviced # Built with --build-arg EXTRAS=cuda,onnx-gpu, and pushed to your registry.
          args:
            - --listen=0.0.0.0:7411
            - --metrics=0.0.0.0:9411
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            - --job=worker
            - --drain-seconds=20s
            - --log-format=json
          env:
            - name: DEVICED_TASK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            - name: DEVICED_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: { name: deviced-token, key: token }
          ports:
            - { name: grpc, containerPort: 7411 }
            - { name: metrics, containerPort: 9411 }
          # Kubernetes' own gRPC probe has no TLS, so these go through the pod's Unix socket.
          startupProbe:
            exec: { command: [deviced, devices] }
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 60
          readinessProbe:
            exec: { command: [deviced, devices] }
            periodSeconds: 15
            timeoutSeconds: 10
          livenessProbe:
            exec: { command: [deviced, devices] }
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 4
          resources:
            requests: { cpu: "4", memory: 16Gi }
            limits: { memory: 16Gi, nvidia.com/gpu: 1 }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: state, mountPath: /home/deviced }
            - { name: tls, mountPath: /tls, readOnly: true }
      volumes:
        - name: tls
          secret: { secretName: deviced-tls, defaultMode: 288 } # 0440
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 20Gi }
