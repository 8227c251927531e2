// The declarations that Widgets.swift imports in place of Foundation's.

__attribute__((objc_root_class)) @interface NSObject
+ (instancetype)alloc;
- (instancetype)init;
@end

@protocol Drawable
- (int)draw;
@optional
- (int)erase;
@end

@interface View : NSObject
@property int width;
- (int)layOutWithHandler:(int (^)(int))handler;
@end
