# frozen_string_literal: true

require 'English'
require 'addressable/uri'
require 'bolt'
require 'bolt/catalog'
require 'fcntl'
require 'io/wait'
require 'json'
require 'rbconfig'
require 'socket'
require_relative 'closed_modules'
require_relative 'functions'
require_relative 'gateway'
require_relative 'patches'
require_relative 'revision'

module Planrunner
  # The program that compiles one run's catalogs. It loads Puppet once, and forks for each node.
  # It never sees a node's name, facts or code, so none can carry over to the next node.
  class Compiler
    # Seconds for which it holds its memory after its last request.
    IDLE = 30
    # Loading these takes most of a small compile's time.
    WARM_UP = <<~PUPPET
      $types = [Target, ResultSet]
      notify { 'a': message => "${[1].map |$n| { $n }.join}" }
      -> package { 'a': } -> file { '/a': } -> exec { '/a': } ~> service { 'a': }
    PUPPET

    # `script` is Bolt's own `bolt_catalog`, and `places` its request's module path and project.
    def initialize(control, script, places)
      @control = control
      @script = script
      @places = places
    end

    def serve
      Puppet::Pops::Functions::Function.prepend(Functions::InFunction)
      Puppet::Parser::Functions.singleton_class.prepend(Functions::InLegacyFunctions)
      Puppet::Module.prepend(ClosedModules::InModule)
      Puppet::Util::Autoload.singleton_class.prepend(ClosedModules::InAutoload)
      Puppet::Pops::Loader::ModuleLoaders::FileBased.prepend(ClosedModules::InLoader)
      Patches.patch_puppet_shortcuts
      Patches.shortcut(Puppet::Util::Autoload.singleton_class, Shortcuts::MissedOnce,
                       get_file: %i[name env], search_directories: %i[env])
      warm_up if @places
      Shortcuts.keep
      while (ends = receive)
        Process.detach(fork { compile(*ends) })
        ends.each(&:close)
      end
      exit!(0)
    end

    private

    def warm_up
      target = { 'name' => 'nowhere.invalid', 'facts' => {}, 'variables' => {}, 'trusted' => {} }
      request = { 'target' => target, 'plan_vars' => {}, 'pdb_config' => {}, 'config' => {} }
      catalog = Bolt::Catalog.new('crit')
      catalog.compile_catalog(@places.merge(request, 'code_ast' => catalog.generate_ast(WARM_UP)))
      # Otherwise a node's compile would leave out a warning that is given only once.
      Puppet.clear_deprecation_warnings
      GC.start
    rescue StandardError, ScriptError
      # A module's broken provider must fail only the catalogs that need it, so begin again without.
      exec(RbConfig.ruby, __FILE__, @script, in: @control)
    end

    def receive
      return unless @control.wait_readable(IDLE)

      _, _, _, rights = @control.recvmsg(1, 0, 256, scm_rights: true)
      rights&.unix_rights
    end

    def compile(bolt, *streams)
      @control.close
      bolt.puts('forked')
      order = JSON.parse(bolt.gets || exit!(1))
      [$stdin, $stdout, $stderr].zip(streams) do |stream, pipe|
        stream.reopen(pipe)
        pipe.close
      end
      ENV.replace(order.fetch('env'))
      Revision.start
      Dir.chdir(order.fetch('folder'))
      watch_functions(order.fetch('journal')) if order['journal']
      report_exit(bolt)
      ARGV.replace(['compile'])
      load @script
    end

    # Before the first function that may have an effect, the gateway hears that this compile must
    # not be repeated.
    def watch_functions(journal)
      told = false
      Gateway.access = journal.fetch('gateway')
      Functions.declared = journal.fetch('declared')
      Functions.observer = lambda do |kind, name, arguments, block, &function|
        if %i[unknown writer].include?(kind) && !told
          told = Gateway.tell('compiling', journal.fetch('key').merge(function: name))
        end
        function.call(arguments, block)
      end
    end

    # Registered first, so it runs last. Ruby's own teardown would take longer than the compile.
    def report_exit(bolt)
      at_exit do
        ending = $ERROR_INFO
        $stderr.print(ending.full_message(highlight: false)) if ending && !ending.is_a?(SystemExit)
        $stdout.flush
        bolt.puts(ending.nil? || (ending.is_a?(SystemExit) && ending.success?) ? 0 : 1)
        exit!(0)
      end
    end
  end
end

control = UNIXSocket.for_fd($stdin.fcntl(Fcntl::F_DUPFD, 3))
$stdin.reopen(File::NULL)
Planrunner::Compiler.new(control, ARGV[0], ARGV[1] && JSON.parse(ARGV[1])).serve
