# frozen_string_literal: true

# The warm launcher's entry point. It is loaded through RUBYOPT into a Ruby that goes on to load
# Bolt by its own route, and takes over when that Ruby is about to exit.
%w[RUBYLIB RUBYOPT].each { |name| ENV[name] = ENV.delete("PLANRUNNER_#{name}") }

at_exit do
  if defined?(Bolt::CLI) && ($!.nil? || $!.is_a?(SystemExit))
    require_relative 'parent'
    Planrunner::Parent.new($stdin).serve
  end
end
