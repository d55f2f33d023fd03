#!lua flags=no-writes
-- What tenants and keys have spent in this shard.
-- params: owners
-- reply:  {the time, {the numbers of SPENDING, for each}}
local params, guard, reply = import 'base'
local now = import 'clock'
local Usage = import 'usage'

local spent = {}
for i, owner in ipairs(params.owners) do spent[i] = guard(nil, Usage.spending, owner) or { 0, 0, 0 } end
return reply({ now, spent })
