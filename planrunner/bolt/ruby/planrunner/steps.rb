# frozen_string_literal: true

require_relative 'branches'
require_relative 'catalogs'
require_relative 'gateway'
require_relative 'heap'
require_relative 'journal'
require_relative 'local'

module Planrunner
  # Tells the gateway of each step as the plan sees it: where it is called, which jobs it makes,
  # and on which nodes it fails. It sends no argument and no command, and of a node's result only errors.
  module Steps
    MAX_MESSAGE = 2000

    class << self
      # The warm-up's steps do not count.
      def start
        @count = 0
        @latest = nil
      end

      # `inputs` is what the plan asks of the nodes. Only a digest of it is kept.
      def around(kind, name, description, targets, inputs, &work)
        parallel = Thread.current[:planrunner_parallel]
        Journal.give_up('ran a step from a thread of its own') unless Journal.on_plan_thread?
        count = @count += 1
        Heap.note_step(count)
        Journal.entry('step', name, [kind, targets, inputs], step: count)
        step = Gateway.tell('steps', kind: kind, name: name, description: text(description), place: place,
                                     entries: Journal.unsent)['step']
        run = -> { with(:planrunner_inputs, inputs) { report(step, count, targets, &work) } }
        results = parallel ? Branches.beside_others(&run) : run.call
        Journal.entry('heard', name, results.map { |result| [result.target, result.error_hash&.[]('kind')] }, step: count)
        results
      end

      # Bolt's printed result does not tell an Error from a Hash, and is cut if it is large.
      def plan_end(value)
        found = within(value)
        Gateway.tell('plan_end', is_error: value.is_a?(Bolt::Error), holds_error: found.any?(Bolt::Error),
                                 errors: errors_in(found.grep(Bolt::Result)), failed_step: failed_step(value))
      end

      def certname(target)
        text(target.host || target.safe_name)
      end

      # A file that the plan has written has another name in each Bolt.
      def file(path)
        File.file?(path) && Values.in_folder?(path) ? File.binread(path) : path
      end

      def with(key, value)
        before = Thread.current[key]
        Thread.current[key] = value
        yield
      ensure
        Thread.current[key] = before
      end

      private

      def report(step, count, targets)
        nodes = targets.map { |target| certname(target) }
        begin
          results = with(:planrunner_step, step) { yield(step) }
        rescue StandardError => e
          results = e.result_set if e.respond_to?(:result_set)
          errors = results ? errors_in(results.results) : nodes.to_h { |node| [node, stated(e)] }
          Gateway.tell('step_end', step: step, nodes: nodes, errors: errors, local_value: Local.value_in(results))
          raise
        ensure
          @latest = [count, results] if count == @count
        end
        Gateway.tell('step_end', step: step, nodes: nodes, errors: errors_in(results.results),
                                 local_value: Local.value_in(results))
        results
      end

      # Only the top of Puppet's stack is of use, since parallel branches share the rest.
      def place
        [*Puppet::Pops::PuppetStack.top_of_stack, Thread.current[:planrunner_yaml_step]].inspect
      end

      # Returns the last step's number, if its uncaught failure is all that ended the plan.
      def failed_step(value)
        cause, *others = causes(value)
        count, results = @latest
        count if count == @count && others.empty? && cause.is_a?(Bolt::RunFailure) && cause.result_set.equal?(results)
      end

      def causes(value)
        return [value] unless value.is_a?(Bolt::ParallelFailure)

        value.details['results'].grep(Bolt::Error).flat_map { |error| causes(error) }
      end

      def within(value)
        case value
        when Bolt::Error then [value, *within(value.details)]
        when Bolt::Result then [value]
        when Bolt::ResultSet then value.results
        when Hash then within(value.values)
        when Array then value.flat_map { |item| within(item) }
        else []
        end
      end

      def errors_in(results)
        results.reject(&:ok?).to_h { |result| [certname(result.target), brief(result.error_hash)] }
      end

      def stated(exception)
        kind = exception.respond_to?(:kind) ? exception.kind : 'puppetlabs.tasks/exception-error'
        brief('kind' => kind, 'msg' => exception.message)
      end

      def brief(error)
        error = { 'msg' => error } unless error.is_a?(Hash)
        message = text(error['msg'].to_s)
        { kind: text(error['kind'].to_s), msg: message[0, MAX_MESSAGE], cut: message.size > MAX_MESSAGE }
      end

      def text(value)
        Gateway.text(value)
      end
    end

    start

    module InExecutor
      METHODS = {
        run_task: %i[targets task arguments options position log_level],
        run_task_with: %i[target_mapping task options position],
        run_command: %i[targets command options position],
        run_script: %i[targets script arguments options position],
        upload_file: %i[targets source destination options position],
        download_file: %i[targets source destination options position],
        wait_until_available: %i[targets description wait_time retry_interval],
        queue_execute: %i[targets],
        run_in_thread: [],
        finish_plan: %i[plan_result]
      }.freeze

      # The archive of plugins that Bolt's own tasks get is never the same twice.
      def run_task(targets, task, arguments, options = {}, *)
        asked = task.name.start_with?('apply_helpers::') ? arguments.reject { |key, _| key == 'plugins' } : arguments
        Steps.around('task', task.name, options[:description], targets, [asked, options]) { super }
      end

      def run_task_with(target_mapping, task, options = {}, *)
        Steps.around('task', task.name, options[:description], target_mapping.keys, [target_mapping, options]) { super }
      end

      def run_command(targets, command, options = {}, *)
        Steps.around('command', 'command', options[:description], targets, [command, options]) { super }
      end

      def run_script(targets, script, arguments, options = {}, *)
        Steps.around('script', 'script', options[:description], targets, [Steps.file(script), arguments, options]) { super }
      end

      def upload_file(targets, source, destination, options = {}, *)
        Steps.around('upload', 'upload', options[:description], targets, [Steps.file(source), destination, options]) { super }
      end

      def download_file(targets, source, destination, options = {}, *)
        Steps.around('download', 'download', options[:description], targets, [source, destination, options]) { super }
      end

      # A wait makes no job, so its results are journalled here. A replay only logs it.
      def wait_until_available(targets, **options)
        Steps.around('wait', 'wait', options[:description], targets, options) do
          waited = nil
          known = Journal.value('wait_until_available') do
            (waited = super).map { |result| { value: result.value, action: result.action, object: result.object } }
          end
          waited || log_action(options.fetch(:description, 'wait until available'), targets) do
            Bolt::ResultSet.new(targets.zip(known).map { |target, parts| Bolt::Result.new(target, **parts) })
          end
        end
      end

      # The block runs on a thread of Bolt's pool, and makes the step's jobs there.
      def queue_execute(targets)
        step = Thread.current[:planrunner_step]
        super(targets) { |*batch| Steps.with(:planrunner_step, step) { yield(*batch) } }
      end

      # The block is one step. It gets its thread only once it has its place in the journal.
      def run_in_thread(&step)
        Steps.with(:planrunner_parallel, true, &step)
      end

      def finish_plan(plan_result)
        Steps.plan_end(plan_result.value) if plan_result.is_a?(Bolt::PlanResult)
        super
      end
    end

    module InApplicator
      def apply_ast(raw_ast, targets, options, plan_vars = {})
        inputs = [raw_ast.offset, options, plan_vars, targets.map { |target| [target.vars, target.facts] }]
        Steps.around('apply', 'apply', options[:description], targets, inputs) do |step|
          Catalogs.step = step
          super
        end
      end
    end

    # A YAML plan's steps have no file and line.
    module InYamlStep
      def evaluate(*)
        Steps.with(:planrunner_yaml_step, object_id) { super }
      end
    end

    module InClient
      def run_task(options)
        step = Thread.current[:planrunner_step]
        super(step ? options.merge(step: step) : options)
      end
    end
  end
end
