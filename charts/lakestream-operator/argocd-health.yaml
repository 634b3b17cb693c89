# Teaches Argo CD when these resources are healthy:
#   kubectl -n argocd patch configmap argocd-cm --patch-file argocd-health.yaml
data:
  resource.customizations.health.lakestream.io_LakestreamCluster: &check |
    if obj.spec ~= nil and obj.spec.suspend then
      return {status = "Suspended", message = "spec.suspend is true"}
    end
    local health = {status = "Progressing", message = "Waiting for the operator"}
    if obj.status == nil or obj.status.observedGeneration ~= obj.metadata.generation then
      return health
    end
    for _, condition in ipairs(obj.status.conditions or {}) do
      if condition.type == "Stalled" and condition.status == "True" then
        return {status = "Degraded", message = condition.message}
      elseif condition.type == "Ready" then
        health.message = condition.message
        if condition.status == "True" then
          health.status = "Healthy"
        end
      end
    end
    return health
  resource.customizations.health.lakestream.io_Stream: *check
  resource.customizations.health.lakestream.io_TableCatalog: *check
  resource.customizations.health.lakestream.io_MaterializationPolicy: *check
  resource.customizations.health.lakestream.io_StreamUser: *check
  resource.customizations.health.lakestream.io_StreamMirror: *check
