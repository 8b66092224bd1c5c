# frozen_string_literal: true

require 'json'
require 'rbconfig'
require 'socket'
require 'stringio'
require_relative 'child'
require_relative 'heap'
require_relative 'patches'

module Planrunner
  # Loads Bolt once, and forks a child for each set of descriptors that the worker sends.
  # It never sees a run's code, parameters or token, so none can carry over to the next run.
  class Parent
    WATCHED = %r{/(bolt/cli|bolt/version|puppet/version|orchestrator_client)\.rb\z}.freeze

    def initialize(stdin)
      @control = UNIXSocket.for_fd(stdin.fcntl(Fcntl::F_DUPFD, 3))
      @control.close_on_exec = true
      stdin.reopen(File::NULL)
    end

    def serve
      @control.puts(JSON.generate(prepare))
      trap('CHLD') { reap }
      while (ends = receive)
        fork do
          # Through either, a plan could reach this process.
          [@control, @lifeline].each(&:close)
          Child.new(*ends).run
        end
        ends.each(&:close)
      end
      exit!(0)
    end

    private

    def prepare
      request = JSON.parse(@control.gets)
      @lifeline = IO.for_fd(request.fetch('lifeline'))
      request.fetch('unset').each { |name| ENV.delete(name) }
      Patches.apply
      # The second round shows that Bolt still works after the first has been cleared away.
      2.times { warm_up(request.fetch('arguments')) }
      Shortcuts.keep
      Dir.chdir('/')
      Heap.prepare_for_children
      { version: Bolt::VERSION, files: [RbConfig.ruby, *$LOADED_FEATURES.grep(WATCHED)] }
    rescue StandardError, ScriptError => e
      @control.puts(JSON.generate(error: e.message.scrub, unknown: e.is_a?(Patches::UnknownBolt)))
      exit!(1)
    end

    # Running a real plan loads what Bolt and Puppet load lazily, and shows that the guard holds.
    def warm_up(arguments)
      load_path = $LOAD_PATH.dup
      printed = capture { Child.run_bolt(arguments) }
      unless printed.strip == JSON.generate(Patches::REFUSAL)
        raise "its warm-up plan did not meet the transport guard: #{printed[-500..] || printed}"
      end

      # Puppet has added each module's lib/, which would shadow a run's own version of it.
      load_path += Gem.loaded_specs.values.flat_map(&:full_require_paths)
      $LOAD_PATH.select! { |folder| load_path.include?(folder) }
      Patches.forget_logging
    end

    def capture
      $stdout = StringIO.new
      yield
      $stdout.string
    ensure
      $stdout = STDOUT
    end

    def receive
      _, _, _, rights = @control.recvmsg(1, 0, 256, scm_rights: true)
      rights&.unix_rights
    end

    def reap
      nil while Process.wait(-1, Process::WNOHANG)
    rescue Errno::ECHILD
      nil
    end
  end
end
