# @summary Walk through what most plans use, and return the error that a local command meets.
# @param targets Never reached: nothing listens where the warm-up's orchestrator should be.
# @param note Any text.
plan planrunner_warmup (TargetSpec $targets = 'nowhere.invalid', Optional[String[1]] $note = undef) {
  out::message("warming up ${note}")
  notice(get_targets($targets).map |$target| { $target.name }.join(', '))
  run_task('planrunner_warmup::nothing', $targets, '_catch_errors' => true)
  run_plan('planrunner_warmup::steps')
  $refused = catch_errors() || { run_command('true', 'localhost') }
  return $refused ? { Error => $refused.kind, default => 'ran a local command' }
}
