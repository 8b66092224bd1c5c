# frozen_string_literal: true

require_relative 'closed_modules'
require_relative 'functions'
require_relative 'host_files'
require_relative 'local'
require_relative 'log_order'
require_relative 'main_plan'
require_relative 'one_compiler'
require_relative 'pool'
require_relative 'run_as'
require_relative 'shortcuts'
require_relative 'steps'

module Planrunner
  # Every change that the warm launcher makes to Bolt. Each method is checked before it is changed.
  module Patches
    REFUSAL = 'planrunner/leaves-pcp'

    class UnknownBolt < StandardError; end

    def self.refuse(what)
      raise Bolt::Error.new("planrunner runs plans only over PCP, and refuses #{what}", REFUSAL)
    end

    def self.refuse_transport(name)
      hint = ", which is only for `localhost` in a wrapper with local_steps: true" if name == 'local'
      refuse("the #{name || 'ssh'} transport#{hint}")
    end

    # `localhost`, and URIs such as local:// or ssh://, would act on or from the service's host.
    module TransportGuard
      def transport(name)
        name == 'pcp' || (name == 'local' && Local.allowed) ? super : Patches.refuse_transport(name)
      end

      # Bolt would otherwise send the step to its PCP targets before it met the others.
      def queue_execute(targets)
        others = targets.reject { |target| target.transport == 'pcp' }
        others.each { |target| Patches.refuse_transport(target.transport) unless Local.target?(target) }
        Local.ask(Thread.current[:planrunner_step], Thread.current[:planrunner_inputs]) if others.any?
        super
      end
    end

    module ContainerGuard
      def exec_docker(*)
        Patches.refuse('containers')
      end
    end

    def self.apply
      require 'orchestrator_client'
      require 'net/http/persistent'
      require 'bolt/applicator'
      require 'bolt/pal/yaml_plan'
      patch_steps
      patch_journal
      patch_host_files
      patch(Bolt::Executor, TransportGuard, transport: %i[transport], queue_execute: %i[targets])
      patch(Bolt::Executor, LogOrder::InExecutor, LogOrder::InExecutor::METHODS)
      patch(Bolt::Util.singleton_class, ContainerGuard, exec_docker: %i[cmd env])
      patch(Bolt::Transport::Orch, RunAsWarning, run_task_job: RunAsWarning::PARAMETERS)
      patch(Puppet::Pal::ScriptCompiler, MainPlan, call_function: MainPlan::PARAMETERS)
      patch(Net::HTTP::Persistent, WidePool, initialize: WidePool::PARAMETERS)
      patch(Bolt::Inventory::Inventory, Local::InInventory, resolve_name: %i[target ext_glob])
      patch_shortcuts
      patch_closed_modules
    end

    def self.patch_closed_modules
      patch(Puppet::Module, ClosedModules::InModule, read_metadata: [], metadata: [])
      patch(Puppet::Util::Autoload.singleton_class, ClosedModules::InAutoload, get_file: %i[name env])
      patch(Puppet::Pops::Loader::ModuleLoaders::FileBased, ClosedModules::InLoader,
            add_to_index: %i[smart_path], find: %i[typed_name])
    end

    def self.patch_shortcuts
      shortcut(Bolt::CLI, Shortcuts::NoBundledContent, bundled_content: %i[options])
      shortcut(OrchestratorClient, Shortcuts::NoTrustStore, create_http: %i[root_url])
      shortcut(OrchestratorClient::Job, Shortcuts::NoReport, report: [])
      shortcut(Bolt::FiberExecutor, Shortcuts::NoLastWait, plan_complete?: [])
      shortcut(Logging::RootLogger, Shortcuts::SameLogLevel, 'level=': %i[level])
      if Bolt::BoltOptionParser.instance_method(:initialize).parameters == [%i[req options]]
        Bolt::BoltOptionParser.singleton_class.prepend(Shortcuts::SameOptionParser)
      end
      shortcut(Bolt::PAL, OneCompiler::InPal,
               get_plan_info: %i[plan_name with_mtime], in_bolt_compiler: %i[compiler_params])
      shortcut(Bolt::Application, OneCompiler::InApplication, run_plan: %i[plan targets params])
      patch_puppet_shortcuts
    end

    # The catalog compiler takes these too.
    def self.patch_puppet_shortcuts
      shortcut(Puppet::Pops::Parser::EvaluatingParser, Shortcuts::ParsedOnce,
               initialize: [], parser: [], parse_string: %i[s file_source])
      shortcut(Puppet::Util::Autoload.singleton_class, Shortcuts::LoadedOnce, load_file: %i[name env], get_file: %i[name env])
      shortcut(Puppet::Util::RubyGems::Gems18Source, Shortcuts::SameGemFolders, directories: [])
      shortcut(Puppet::Settings, Shortcuts::OnlyGivenOptions, parse_global_options: %i[args], optparse_addargs: %i[options])
    end

    def self.patch_steps
      patch(Bolt::Executor, Steps::InExecutor, Steps::InExecutor::METHODS)
      patch(Bolt::Applicator, Steps::InApplicator, apply_ast: %i[raw_ast targets options plan_vars])
      patch(Bolt::PAL::YamlPlan::Step, Steps::InYamlStep, evaluate: %i[scope evaluator])
      patch(OrchestratorClient, Steps::InClient, run_task: %i[options])
    end

    def self.patch_host_files
      patch(Bolt::Config.singleton_class, HostFiles::NoBoltDefaults, load_defaults: [])
      patch(Bolt::PuppetDB::Config.singleton_class, HostFiles::NoPuppetDbDefaults, default_config: [])
      patch(OrchestratorClient::Config, HostFiles::NoOrchestratorDefaults,
            initialize: HostFiles::NoOrchestratorDefaults::PARAMETERS)
    end

    def self.patch_journal
      Bolt::PAL.load_puppet
      patch(Bolt::FiberExecutor, Branches::InFiberExecutor, Branches::InFiberExecutor::METHODS)
      patch(Bolt::Applicator, Catalogs::InApplicator, compile: %i[target scope])
      patch(Puppet::Pops::Functions::Function, Functions::InFunction, call: %i[scope args block])
      patch(Puppet::Parser::Functions.singleton_class, Functions::InLegacyFunctions, newfunction: %i[name options block])
      patch(Puppet::Pops::Time::Timestamp.singleton_class, Journal::InTimestamp, now: [])
      Open3.singleton_class.prepend(Catalogs::InOpen3)
    end

    # Otherwise a child would print each warning twice, or not at all if it is printed only once.
    def self.forget_logging
      Logging.logger[:root].clear_appenders
      Logging.appenders.each(&:close)
      Logging.appenders.reset
      Bolt::Logger.instance_variable_get(:@warnings).clear
      Puppet::Util::Logging.instance_method(:clear_deprecation_warnings).bind(Puppet).call
    end

    # Where the method is another, runs only start more slowly.
    def self.shortcut(target, change, expected)
      patch(target, change, expected)
    rescue UnknownBolt
      nil
    end

    def self.patch(target, change, expected)
      expected.each do |name, parameters|
        known = target.method_defined?(name) || target.private_method_defined?(name)
        next if known && target.instance_method(name).parameters.map(&:last) == parameters

        raise UnknownBolt, "in Bolt #{Bolt::VERSION}, #{target}##{name} is not the method that it knows"
      end
      target.prepend(change)
    end
  end
end
