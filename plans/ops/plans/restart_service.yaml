description: Restart a service with the `service` task of puppetlabs-service.
parameters:
  service:
    type: String[1]
    description: The service's name.
  targets:
    type: TargetSpec
    description: Where to restart it.
steps:
  - message: "Restarting ${service}"
  - name: restart
    task: service
    targets: $targets
    parameters:
      action: restart
      name: $service
    catch_errors: true
return: $restart
