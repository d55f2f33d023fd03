#!lua flags=allow-oom
-- Adds to the audit log, and drops its oldest entries. A repeated call adds nothing.
-- params: keep, how many entries
-- bytes:  each `AuditEntry`, as JSON
local KEY = import 'schema'
local call, params, reply = import 'base'
local stamp = import 'clock'

for i = 2, #ARGV do call('ZADD', KEY.audit_log, 'NX', stamp(), ARGV[i]) end
call('ZREMRANGEBYRANK', KEY.audit_log, 0, -params.keep - 1)
return reply()
