apiVersion: 1
providers:
  - {name: fabric, type: file, options: {path: /etc/fabric/dashboards}}
