#!lua flags=allow-oom
-- Describes the jobs that are named, or else one page of an index.
-- params: jobs; or index ('due' or 'kept'), first, count
-- reply:  {what `describe` gives for each job that exists, how many ids were looked at}
local KEY = import 'schema'
local call, params, guard, reply = import 'base'
local describe = import 'describe'
local commit = import 'dispatch'
local Sweep = import 'sweep'

Sweep.run()
commit()
local index = params.index == 'due' and KEY.due or KEY.kept
local ids = params.jobs or call('ZRANGE', index, params.first, params.first + params.count - 1, 'REV')
local found = {}
for _, id in ipairs(ids) do found[#found + 1] = guard(id, describe, id) end
return reply({ found, #ids })
