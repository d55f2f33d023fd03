-- When the shard was last swept. It is apart from sweep.lua, so that a script can ask without defining the sweep.
local call, SHARD = import 'base'
local now = import 'clock'

local swept, was_behind = unpack(call('HMGET', SHARD, 'swept', 'behind'))
swept = tonumber(swept)

local INTERVAL = 100
local sweep_due = was_behind or not swept or math.abs(now - swept) >= INTERVAL

return sweep_due, swept, was_behind
