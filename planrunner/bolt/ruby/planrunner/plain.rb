# frozen_string_literal: true

# The plain launcher's one change to Bolt, where the `bolt` command heeds RUBYOPT. Nothing relies on
# it: it only makes many parallel steps safe on a busy machine.
require_relative 'pool'

%w[RUBYLIB RUBYOPT].each { |name| ENV[name] = ENV.delete("PLANRUNNER_#{name}") }

TracePoint.new(:end) do |trace|
  next unless trace.path.end_with?('/net/http/persistent.rb') && trace.self.is_a?(Class)
  next unless Module.instance_method(:name).bind(trace.self).call == 'Net::HTTP::Persistent'

  trace.disable
  known = trace.self.instance_method(:initialize).parameters.map(&:last)
  trace.self.prepend(Planrunner::WidePool) if known == Planrunner::WidePool::PARAMETERS
end.enable
