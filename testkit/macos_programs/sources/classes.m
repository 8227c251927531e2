// A subclass, an instance variable, a category, +load, a protocol and selector uniquing.
#import <objc/NSObject.h>
#import <objc/runtime.h>
#include <stdio.h>

@protocol Counting
- (int)increment;
@end

@interface Counter : NSObject <Counting>
@property int count;
@end

@implementation Counter
+ (void)load { puts("loaded"); }
- (int)increment { return ++self.count; }
@end

@implementation Counter (Doubling)
- (int)doubledCount { return 2 * self.count; }
@end

int main(void) {
    Counter *counter = [Counter new];
    [counter increment];
    int conforms = [counter conformsToProtocol:@protocol(Counting)];
    printf("%d %d %d\n", [counter doubledCount], conforms, @selector(increment) == sel_registerName("increment"));
}
