# frozen_string_literal: true

# The plain launcher's changes to Bolt, where the `bolt` command heeds RUBYOPT. Each is made as its
# class is defined, if the method is the known one. No guard relies on them.
require_relative 'pool'
require_relative 'run_as'

%w[RUBYLIB RUBYOPT].each { |name| ENV[name] = ENV.delete("PLANRUNNER_#{name}") }

changes = {
  'Net::HTTP::Persistent' => [Planrunner::WidePool, :initialize, '/net/http/persistent.rb'],
  'Bolt::Transport::Orch' => [Planrunner::RunAsWarning, :run_task_job, '/bolt/transport/orch.rb']
}
name_of = Module.instance_method(:name)

TracePoint.new(:end) do |trace|
  name = name_of.bind(trace.self).call
  change, method, file = changes[name]
  next unless change && trace.path.end_with?(file)

  changes.delete(name)
  trace.disable if changes.empty?
  defined = trace.self.method_defined?(method) || trace.self.private_method_defined?(method)
  known = defined && trace.self.instance_method(method).parameters.map(&:last)
  trace.self.prepend(change) if known == change::PARAMETERS
end.enable
