-- The shard's settings, which are `ShardSettings` in fabric/fleet.py.
local CONST = import 'schema'
local call, guard, SHARD, settings_json = import 'base'

local settings

local function setting(name)
  if not settings then
    settings = CONST.JSON_SETTING_DEFAULTS
    if settings_json then
      for stored, value in pairs(guard(nil, cjson.decode, settings_json) or {}) do settings[stored] = value end
    end
  end
  if settings[name] == nil then -- a setting added since release 0.1.0 has a field of its own
    local defaults = CONST.FIELD_SETTING_DEFAULTS
    settings[name] = cjson.decode(call('HGET', SHARD, name) or defaults[name])
  end
  return settings[name]
end

return setting
